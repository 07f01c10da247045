"""empty_cache() beside threads that copy in, multiply and copy out, each on a stream of its own."""

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._several_devices import use_several

SHIMS = ["torch.device_copies"]


def scenario(trial: Trial) -> None:
    device = use_several(trial)[0]
    backend, is_real = torch.get_device_module(device), device.startswith("cuda")
    side = 1024 if is_real else 32
    # Small whole numbers, so that the product is exact in any order of summation.
    matrices = [torch.randint(4, (side, side)).float() for _ in range(trial.threads + 1)]
    checksums = [(matrix @ matrix).double().sum() for matrix in matrices]
    streams = [backend.Stream(device) for _ in matrices]

    def multiply(number: int) -> None:
        with backend.stream(streams[number]):
            source = matrices[number].pin_memory() if is_real else matrices[number]
            on_device = source.to(device, non_blocking=True)
            product = (on_device @ on_device).cpu()
        trial.expect(product.double().sum() == checksums[number], "a product's checksum is wrong")

    trial.hammer(lambda number: multiply(number) if number else backend.empty_cache(), threads=trial.threads + 1)
