"""Export, its loader and the ONNX exporter keep the state of the current call in module globals. They take turns."""

from functools import partial
from types import ModuleType

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Patch, mentions
from ftsafe._torch.eager import unless_compiling
from ftsafe.shims.torch._tracing_lock import only_for_the_tracer, tracing_alone

_ENTRY_POINTS = {
    "torch": [
        *(f"export.{name}" for name in ("export", "export_for_training", "draft_export", "load", "unflatten")),
        "export.ExportedProgram.run_decompositions",
    ],
    "torch.export._trace": ["_export"],
    "torch._export.serde.serialize": ["GraphModuleDeserializer.deserialize"],
    "torch._functorch.aot_autograd": ["aot_export_module", "create_aot_state", "create_aot_dispatcher_function"],
    "torch._inductor": ["aoti_compile_and_package", "aot_compile"],
    "torch.onnx": ["export"],
}


def apply(module: ModuleType, patch: Patch) -> None:
    found = [target for path in _ENTRY_POINTS[module.__name__] if (target := _locate(module, path))]
    if not found:
        raise NotNeeded(f"{module.__name__} has none of its entry points in this version")
    for owner, name in found:
        patch.redirect(owner, name, partial(tracing_alone, swaps_weights=True))

    if module.__name__ == "torch.onnx":
        patch.redirect(module, "is_in_onnx_export", unless_compiling(only_for_the_tracer))
    if module.__name__ == "torch" and "_is_compiling_flag" in mentions(module.compiler, "is_compiling"):
        for name in {"is_compiling", "is_exporting"} & set(vars(module.compiler)):  # later versions: per thread
            patch.redirect(module.compiler, name, only_for_the_tracer)


def _locate(owner: object, path: str) -> tuple[object, str] | None:
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    return (owner, name) if name in vars(owner) else None
