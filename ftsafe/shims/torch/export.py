"""Export, its loader and the ONNX exporter keep the state of the current call in module globals. They take turns."""

from functools import partial
from types import ModuleType

from ftsafe._patching.patch import Patch, mentions
from ftsafe._torch import names
from ftsafe._torch.eager import unless_compiling
from ftsafe.shims.torch._tracing_lock import only_for_the_tracer, tracing_alone

_ENTRY_POINTS = {
    "torch": [
        *(f"export.{name}" for name in ("export", "draft_export", "load", "unflatten")),
        "export.ExportedProgram.run_decompositions",
    ],
    **names.EXPORT_ENTRY_POINTS,
    "torch.onnx": ["export"],
}
_RETIRED = {"torch": ["export.export_for_training"], **names.RETIRED_EXPORT_ENTRY_POINTS}


def apply(module: ModuleType, patch: Patch) -> None:
    found = [_locate(module, path) for path in _ENTRY_POINTS[module.__name__]]
    retired = [_locate(module, path) for path in _RETIRED.get(module.__name__, ())]
    for owner, name in found + [(owner, name) for owner, name in retired if name in vars(owner)]:
        patch.redirect(owner, name, partial(tracing_alone, swaps_weights=True))

    if module.__name__ == "torch.onnx":
        patch.redirect(module, "is_in_onnx_export", unless_compiling(only_for_the_tracer))
    if module.__name__ == "torch" and names.COMPILING_FLAG in mentions(module.compiler, "is_compiling"):
        for name in {"is_compiling", "is_exporting"} & set(vars(module.compiler)):  # later versions: per thread
            patch.redirect(module.compiler, name, only_for_the_tracer)


def _locate(owner: object, path: str) -> tuple[object, str]:
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    return owner, name
