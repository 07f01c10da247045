"""Build and run AutoModel's architectures on stock and under ftsafe, and compare them.

    python tools/architectures.py [--only building|sharing] [--every N] [--jobs N] [--verbose] [MODEL_TYPE ...]

Building: each is built from its default config on the meta device in bfloat16, and must match in names, dtypes, shapes
and ties. Those that are small enough are also built for real from a seed, and must match bit for bit.

Sharing: each is made small, and called from four threads with mixed shapes and options. Every result must be one that
stock gives on one thread. It counts as parallel if the four calls meet inside it, and none of them takes a turn.
"""

import argparse
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a backbone on the hub

import torch
import transformers
from architectures_sharing import NOT_RUN, PARALLEL, TAKES_TURNS, WRONG, share
from transformers import AutoConfig, AutoModel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import ftsafe
from ftsafe.stress.trial import identical

MOST_PARAMETERS_TO_INITIALISE = 40_000_000
LEAST_PARALLEL = 0.98
MATCHES, IS_IDENTICAL, DIFFERS, NOT_BUILT = "matches", "is identical", "differs", "does not build on stock"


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


def build(model_type):
    try:
        outcome = differences(model_type)
    except Exception as error:
        return DIFFERS, f"{type(error).__name__}: {error}"
    if outcome is None:
        return NOT_BUILT, ""
    return DIFFERS if outcome[0] else IS_IDENTICAL if outcome[1] else MATCHES, ", ".join(sorted(outcome[0])[:4])


CHECKS = {"building": build, "sharing": share}


def check(names, model_type):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    return [CHECKS[name](model_type) for name in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_MAPPING_NAMES))
    parser.add_argument("--only", choices=CHECKS, help="make one of the two checks")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth architecture")
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="how many processes to use")
    parser.add_argument("--verbose", action="store_true", help="also say why an architecture was not run")
    arguments = parser.parse_args()
    if unknown := set(arguments.model_types) - set(MODEL_MAPPING_NAMES):
        parser.error(f"AutoModel does not know {', '.join(sorted(unknown))}")
    names, model_types = [arguments.only] if arguments.only else list(CHECKS), arguments.model_types[:: arguments.every]

    count, passed = Counter(), True
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for model_type, outcomes in zip(model_types, pool.map(partial(check, names), model_types), strict=True):
            for verdict, detail in outcomes:
                count[verdict] += 1
                if verdict in (DIFFERS, WRONG, TAKES_TURNS) or (arguments.verbose and verdict == NOT_RUN):
                    print(f"{model_type} {verdict}: {detail}", flush=True)
    if "building" in names:
        matched = count[MATCHES] + count[IS_IDENTICAL]
        print(f"{matched} match ({count[IS_IDENTICAL]} also bit for bit), {count[DIFFERS]} differ, ", end="")
        print(f"{count[NOT_BUILT]} do not build on stock")
        passed = matched and not count[DIFFERS]
    if "sharing" in names:
        ran = count[PARALLEL] + count[TAKES_TURNS] + count[WRONG]
        print(f"{ran} ran from four threads: {count[PARALLEL]} in parallel, {count[TAKES_TURNS]} take turns, ", end="")
        print(f"{count[WRONG]} wrong; {count[NOT_RUN]} do not run small on stock")
        passed = passed and ran and not count[WRONG] and count[PARALLEL] >= LEAST_PARALLEL * ran
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
