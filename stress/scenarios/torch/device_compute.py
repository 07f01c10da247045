"""empty_cache() beside threads that copy in, multiply and copy out, each on a stream of its own."""

from contextlib import nullcontext

import torch

from ftsafe.stress import Trial

SHIMS = ["torch.device_copies"]


def scenario(trial: Trial) -> None:
    device = trial.device()
    backend, has_streams = torch.get_device_module(device), device.startswith("cuda")
    side = 1024 if has_streams else 32
    # Small whole numbers, so that the product is exact in any order of summation.
    matrices = [torch.randint(4, (side, side)).float() for _ in range(trial.threads + 1)]
    checksums = [(matrix @ matrix).double().sum() for matrix in matrices]
    streams = [backend.Stream(device) if has_streams else None for _ in matrices]

    def multiply(number: int) -> None:
        with backend.stream(streams[number]) if has_streams else nullcontext():
            source = matrices[number].pin_memory() if has_streams else matrices[number]
            on_device = source.to(device, non_blocking=True)
            product = (on_device @ on_device).cpu()
        trial.expect(product.double().sum() == checksums[number], "a product's checksum is wrong")

    trial.hammer(lambda number: multiply(number) if number else backend.empty_cache(), threads=trial.threads + 1)
