"""Quantise a Llama-style model layer by layer on a DevicePool, offload to disk, and save in shards.

    python examples/quantize.py OUTPUT [--workers 4] [--check]

Calibration text runs through each layer to see which inputs of its linear modules matter. Workers then quantise
those modules to 4 bits and write them to a scratch folder, and the layer leaves memory. At the end the modules are
streamed from disk into a checkpoint. They are expanded again on the way, so that stock `from_pretrained` loads it.
"""

import argparse
import filecmp
import os
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftsafe
import ftsafe.auto

GROUP = 32
LEVELS = 7  # on each side of zero
CALIBRATION = """\
The harbour froze early that year, and the ferries stayed in dock until March. People crossed on foot instead,
pulling sledges of flour, nails and lamp oil. To find the area of a circle, multiply the square of its radius by pi.
def mean(values): return sum(values) / len(values)
"Would you like tea or coffee?" she asked. "Neither, thank you," he said, "but I could do with a glass of water."
Plants turn light, water and carbon dioxide into sugar, and give off oxygen as they do so.
"""


def quantize_weight(weight, importance):
    """Round each group of columns to the grid that hurts the module's output least."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    importance = importance.view(-1, GROUP)
    widest = groups.abs().amax(-1, keepdim=True).clamp_min(1e-8) / LEVELS
    scales, least_error = widest, torch.full_like(widest, torch.inf)
    for shrink in (1.0, 0.95, 0.9, 0.85, 0.8, 0.75):
        candidate = widest * shrink
        rounded = (groups / candidate).round_().clamp_(-LEVELS, LEVELS).mul_(candidate)
        error = rounded.sub_(groups).square_().mul_(importance).sum(-1, keepdim=True)
        scales, least_error = torch.where(error < least_error, candidate, scales), torch.minimum(error, least_error)
    codes = (groups / scales).round_().clamp_(-LEVELS, LEVELS).add_(LEVELS).to(torch.uint8)
    return {"codes": codes[..., ::2] << 4 | codes[..., 1::2], "scales": scales}


def expand(codes, scales):
    unpacked = torch.stack([codes >> 4, codes & 15], -1).flatten(-2)
    return ((unpacked.float() - LEVELS) * scales).flatten(1)


def quantize_module(module, importance, path, device=None):
    """One task: to the device, quantise, offload, and leave the rounded weight in the module."""
    device = device or ftsafe.DevicePool.current_device()
    packed = quantize_weight(module.weight.to(device), importance.to(device))
    save_file({name: tensor.cpu() for name, tensor in packed.items()}, path)
    module.weight.copy_(expand(**packed))


def calibrate(modules, run_layer):
    """Return the mean square of each module's inputs, by column."""
    importance = {}

    def record(name, module, inputs):
        importance[name] = inputs[0].square().mean((0, 1))

    hooks = [module.register_forward_pre_hook(partial(record, name)) for name, module in modules.items()]
    run_layer()
    for hook in hooks:
        hook.remove()
    return importance


@torch.no_grad()  # the pool's tasks inherit this
def quantize(model, token_ids, output, workers, device="cpu", max_shard_size="100MB"):
    """With no workers, everything runs on the calling thread."""
    state, dtype = {}, model.dtype
    hidden = model.model.embed_tokens(token_ids).float()
    positions = model.model.rotary_emb(hidden, torch.arange(token_ids.shape[1])[None])
    total = sum(isinstance(module, torch.nn.Linear) for module in model.model.layers.modules())
    with (
        tempfile.TemporaryDirectory() as scratch,
        ftsafe.DevicePool({device: workers}, max_bytes="256 MiB", empty_cache_every=32)
        if workers
        else nullcontext() as pool,
        tqdm(total=total, unit="module", desc=f"{workers or 'no'} workers") as progress,
    ):
        for number, layer in enumerate(model.model.layers):
            prefix = f"model.layers.{number}"
            modules = {
                name: each for name, each in layer.named_modules(prefix=prefix) if isinstance(each, torch.nn.Linear)
            }
            state |= layer.state_dict(prefix=f"{prefix}.")
            run_layer = partial(layer.float(), hidden, position_embeddings=positions, attention_mask=None)
            importance, tasks = calibrate(modules, run_layer), []
            for name, module in sorted(modules.items(), key=lambda item: -item[1].weight.numel()):
                path = state[f"{name}.weight"] = Path(scratch, name)
                job = partial(quantize_module, module, importance[name], path)
                if pool:
                    # The search holds about three copies of the weight.
                    tasks.append(pool.on(device, nbytes=3 * module.weight.nbytes).submit(job))
                else:
                    job(device)
                    progress.update()
            for task in tasks:
                task.result()
                progress.update()
            hidden = run_layer()  # the next layer is calibrated on this one's rounded output
            layer.to("meta")

        def stream():
            for name, tensor in (model.state_dict() | state).items():
                if name == "lm_head.weight" and model.config.tie_word_embeddings:
                    continue  # the loader restores it, which save_sharded cannot know of a stream
                yield name, expand(**load_file(tensor)).to(dtype) if isinstance(tensor, Path) else tensor

        ftsafe.save_sharded(stream(), output, max_shard_size, workers=workers or 1)
    model.config.save_pretrained(output)


def run(options, output, workers):
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.calibration.read_text(encoding="utf-8") if options.calibration else CALIBRATION
    token_ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=2048).input_ids
    if not token_ids.numel():
        raise SystemExit("The calibration text is empty.")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="auto")
    quantize(model, token_ids, output, workers, options.device)
    model.generation_config.save_pretrained(output)
    tokenizer.save_pretrained(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="folder for the checkpoint")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, help="a text file, instead of the built-in sample")
    parser.add_argument("--device", default="cpu", help="cpu, cuda for every GPU, or one such as cuda:0")
    parser.add_argument(
        "--workers", type=int, default=min(os.cpu_count() or 1, 4), help="per device; 0 for a serial run"
    )
    parser.add_argument("--check", action="store_true", help="repeat serially, and compare every byte")
    options = parser.parse_args()

    torch.set_num_threads(1)  # a sum split over a different number of threads rounds differently
    run(options, options.output, options.workers)
    if options.check:
        with tempfile.TemporaryDirectory() as serial:
            run(options, serial, workers=0)
            same, different, missing = filecmp.cmpfiles(serial, options.output, os.listdir(serial), shallow=False)
        if different or missing:
            raise SystemExit(f"These files differ from the serial run's: {different + missing}")
        print(f"All {len(same)} files are byte-identical to the serial run's.")


if __name__ == "__main__":
    main()
