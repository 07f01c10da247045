"""`encode`, `predict` and `rank` call the model once for each batch. `exclusive` waits for the whole of them."""

from types import ModuleType

from ftsafe._patching.patch import Patch, expect
from ftsafe.shims._sharing import call_one_version, gate_methods


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module.SentenceTransformer, "encode")
    expect(module.CrossEncoder, "predict")
    exported = [value for name, value in vars(module).copy().items() if name.endswith(("Transformer", "Encoder"))]
    kinds = {value for value in exported if isinstance(value, type) and hasattr(value, "named_modules")}
    for kind in kinds:
        if kinds.isdisjoint(kind.__mro__[1:]):
            gate_methods(patch, kind, r"(encode|predict|rank)(_query|_document)?", call_one_version)
