"""Prints each operator call whose outcome under `ftsafe.default_dtype` is not what torch's own default gives.

    python every_operator.py SAMPLES DTYPE...

The operators come from torch's lists: ATen's schemas for the factories, and the database behind torch's own tests for
the rest, with up to SAMPLES inputs of each. A program of its own, since importing the database changes torch's flags.
"""

import itertools
import re
import sys
import warnings
from contextlib import contextmanager
from functools import partial

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map_only

import ftsafe

SAMPLES, DEFAULTS = int(sys.argv[1]), [getattr(torch, name) for name in sys.argv[2:]]
# Integers that neither 16-bit float holds exactly, and numbers that fall between them.
WIDE, NUMBERS = torch.tensor([1, 3, 257, 259, 2049, 2051]), (2, 256.5, 2049.0, 0.3 + 1j)
FILLERS = {"List[int]": [2, 3], "int": 3, "number": 2.5, "float": 0.5, "bool": True}


@contextmanager
def really(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def described(value, has_values):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
    return value.dtype, value.shape, has_values and repr(dense.flatten()[:200].clone().tolist())


def outcome(name, function, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    torch.default_generator.manual_seed(0)
    try:
        result = function(*args, **kwargs)
    except Exception:
        return None
    return [described(leaf, has_values=not re.search("empty|resize|dep_token", name)) for leaf in tree_leaves(result)]


def in_torch(name, *args, **kwargs):
    return getattr(torch, name)(*args, **kwargs)


def factories():
    for name in sorted(
        {name[6:].partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::"}
    ):
        packet = getattr(torch.ops.aten, name)
        for overload in (getattr(packet, overload) for overload in packet.overloads()):
            arguments = overload._schema.arguments
            required = [each for each in arguments if not each.has_default_value()]
            if "dtype" not in {each.name for each in arguments} or "quantized" in name or "cudnn" in name:
                continue
            if all(str(each.type) in FILLERS or each.name == "generator" for each in required):
                args = [FILLERS[str(each.type)] for each in required if not each.kwarg_only]
                kwargs = {each.name: FILLERS.get(str(each.type)) for each in required if each.kwarg_only}
                for function in (overload, packet, partial(in_torch, name)):
                    yield str(overload), function, args, kwargs
                    yield str(overload), function, args, {**kwargs, "dtype": None}


def samples_of(op):
    for dtype in (torch.int64, torch.bool, torch.float32, torch.bfloat16):
        if op.supports_dtype(dtype, "cpu"):
            for sample in itertools.islice(op.sample_inputs("cpu", dtype), SAMPLES):
                yield (sample.input, *sample.args), {**sample.kwargs}
                if dtype is torch.int64 and torch.is_tensor(sample.input) and sample.input.dtype is dtype:
                    yield (sample.input * 37, *sample.args), {**sample.kwargs}  # beyond what bfloat16 holds exactly
                if "dtype" in sample.kwargs:
                    yield (sample.input, *sample.args), {k: v for k, v in sample.kwargs.items() if k != "dtype"}
    if isinstance(op, database.BinaryUfuncInfo) or op.name in ("bucketize", "searchsorted", "isin", "clamp"):
        for other in (*NUMBERS, WIDE.flip(0), WIDE.bfloat16(), torch.tensor(0.3), WIDE[2], WIDE[4:5]):
            yield from [((WIDE, other), {}), ((other, WIDE), {})]
        yield (3, 0.7), {}
    elif isinstance(op, database.UnaryUfuncInfo):
        yield (WIDE,), {}


def operators():
    for op in database.op_db:
        forms = [op.op, op.method_variant, op.inplace_variant, op.operator_variant]
        forms.append(getattr(torch.ops.aten, op.aten_name or op.name.replace(".", "_"), None))
        for args, kwargs in samples_of(op):
            yield from ((op.name, function, args, kwargs) for function in forms if callable(function))
            if op.supports_out and isinstance(op, database.UnaryUfuncInfo | database.BinaryUfuncInfo):
                yield op.name, op.op, args, {**kwargs, "out": torch.empty(0, dtype=torch.float32)}
    for op in (*database.foreach_unary_op_db, *database.foreach_binary_op_db):
        for others in ((), (3,), (0.3,), ([2, 0.3],), ([WIDE, WIDE],)):
            yield op.name, op.method_variant, ([WIDE, WIDE.float()], *others), {}


def main():
    torch.manual_seed(0)
    calls = [*factories(), *operators()]
    compared = set()
    for dtype in DEFAULTS:
        with really(dtype):
            wanted = [outcome(*call) for call in calls]
        with ftsafe.default_dtype(dtype):
            for call, want in zip(calls, wanted, strict=True):
                if want is not None:
                    compared.add(call[0])
                    if (got := outcome(*call)) != want:
                        print(f"DIFFERS {call[0]} under {dtype}: {call[1:]} gave {got}, not {want}".replace("\n", ""))
    print(len(compared), "operators,", len(calls), "calls")


with warnings.catch_warnings(action="ignore"):
    main()
