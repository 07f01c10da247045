"""Build AutoModel's architectures on stock and under ftsafe, and compare them.

    python tools/architectures.py [--every N] [MODEL_TYPE ...]

Each is built from its default config on the meta device in bfloat16, and must match in names, dtypes, shapes and
ties. Those that are small enough are also built for real from a seed, and must match bit for bit.
"""

import argparse
import os
import sys
import warnings

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a backbone on the hub

import torch
import transformers
from transformers import AutoConfig, AutoModel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import ftsafe
from ftsafe.stress.trial import identical

MOST_PARAMETERS_TO_INITIALISE = 40_000_000


def tensors_of(model_type, device):
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModel.from_config(AutoConfig.for_model(model_type), dtype=torch.bfloat16)
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    for prefix, module in model.named_modules():
        tensors |= {f"{prefix}.{name}": value for name, value in vars(module).items() if torch.is_tensor(value)}
    return tensors


def outline(tensors):
    first_names = {}
    return {
        name: (tensor.dtype, tensor.shape, tensor.device, first_names.setdefault(id(tensor), name))
        for name, tensor in tensors.items()
    }


def differences(model_type):
    """Return the names that differ and whether values were compared, or None if stock cannot build the model."""
    try:
        stock = tensors_of(model_type, "meta")
    except Exception:
        return None
    with ftsafe.patched():
        got, want = outline(tensors_of(model_type, "meta")), outline(stock)
    names = [name for name in {*got, *want} if got.get(name) != want.get(name)]
    if names or sum(tensor.numel() for tensor in stock.values()) > MOST_PARAMETERS_TO_INITIALISE:
        return names, False
    # What upstream leaves uninitialised is filled with NaN, so that it compares equal.
    torch.use_deterministic_algorithms(True)
    try:
        want = tensors_of(model_type, "cpu")
        with ftsafe.patched():
            got = tensors_of(model_type, "cpu")
    finally:
        torch.use_deterministic_algorithms(False)
    return [name for name in want if not identical(got[name], want[name])], True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_MAPPING_NAMES))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth architecture")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)

    matched = seeded = differing = unbuildable = 0
    for model_type in arguments.model_types[:: arguments.every]:
        try:
            outcome = differences(model_type)
        except Exception as error:
            outcome = [f"{type(error).__name__}: {error}"], False
        if outcome is None:
            unbuildable += 1
        elif outcome[0]:
            differing += 1
            print(f"{model_type} differs: {', '.join(sorted(outcome[0])[:4])}", flush=True)
        else:
            matched += 1
            seeded += outcome[1]
    print(f"{matched} match ({seeded} also bit for bit), {differing} differ, {unbuildable} do not build on stock")
    return 1 if differing or not matched else 0


if __name__ == "__main__":
    sys.exit(main())
