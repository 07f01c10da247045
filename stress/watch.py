"""The process-wide state that races in these libraries leave changed: a snapshot of it, and what differs later.

It imports no library: only those already imported are watched.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from operator import is_
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

_ABSENT: Any = object()

_FLAGS = {
    "torch.get_float32_matmul_precision()": "float32_matmul_precision",
    "torch.are_deterministic_algorithms_enabled()": "deterministic_algorithms",
    "torch.backends.cudnn.enabled": "cudnn_enabled",
    "torch.backends.cudnn.benchmark": "cudnn_benchmark",
    "torch.backends.cudnn.deterministic": "cudnn_deterministic",
    "torch.backends.cudnn.allow_tf32": "cudnn_allow_tf32",
    "torch.backends.mkldnn.enabled": "mkldnn_enabled",
    "torch.backends.mkldnn.deterministic": "mkldnn_deterministic",
    "torch.backends.nnpack's enabled flag": "nnpack_enabled",
}
"""Those that torch._C reads with _get_NAME and writes with _set_NAME."""
_SETTINGS = {
    "torch.get_default_dtype()": ("get_default_dtype", "_set_default_dtype"),
    "torch.is_anomaly_enabled()": ("is_anomaly_enabled", "set_anomaly_enabled"),
    "torch.is_grad_enabled()": ("is_grad_enabled", "_set_grad_enabled"),
    **{label: (f"_get_{name}", f"_set_{name}") for label, name in _FLAGS.items()},
    **{
        f"torch.backends.cuda.{kind}_sdp_enabled()": (f"_get_{kind}_sdp_enabled", f"_set_sdp_use_{kind}")
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
}
_MODULES = (
    *("torch", "torch.nn", "torch.nn.init", "torch.nn.functional", "torch.cuda", "torch.backends.mha"),
    *("torch.utils.checkpoint", "transformers.modeling_utils", "transformers.initialization"),
    *("diffusers.models.modeling_utils", "accelerate.big_modeling"),
)
_CLASSES = {
    "torch": ("Tensor",),
    "torch.nn": ("Module", "Parameter", "Linear", "Embedding", "LayerNorm"),
    "transformers.modeling_utils": ("PreTrainedModel",),
    "transformers.configuration_utils": ("PretrainedConfig", "PreTrainedConfig"),
    "transformers.tokenization_utils_base": ("PreTrainedTokenizerBase",),
    "transformers.generation.utils": ("GenerationMixin",),
}
_SWITCHES = {"_init_weights", "_is_quantized", "_is_ds_init_called", "_is_fastpath_enabled"}
"""The module globals that are swapped but not callable. Other such globals are caches and counters."""


class Change(NamedTuple):
    name: str
    description: str
    is_attribute: bool
    undo: Callable[[], object]


class Snapshot:
    def __init__(self) -> None:
        self._environment = _raw_environment().copy()
        self._settings = _settings()
        self._namespaces = {label: (owner, dict(vars(owner))) for label, owner in _owners()}

    def changes(self) -> list[Change]:
        return [*self._changed_variables(), *self._changed_settings(), *self._changed_attributes()]

    def accept_changes_since(self, earlier: "Snapshot") -> None:
        """Treat what has changed since `earlier`, and libraries imported since, as if they had always been so."""
        now = Snapshot()
        _carry_over(earlier._environment, now._environment, self._environment)
        _carry_over(earlier._settings, now._settings, self._settings)
        for label, (owner, values) in now._namespaces.items():
            if label in self._namespaces and label in earlier._namespaces:
                _carry_over(earlier._namespaces[label][1], values, self._namespaces[label][1])
            else:
                self._namespaces[label] = owner, values

    def _changed_variables(self) -> Iterator[Change]:
        now = _raw_environment().copy()
        for key in sorted(self._environment.keys() | now.keys()):
            if (old := self._environment.get(key)) != (new := now.get(key)):
                name = os.fsdecode(key)
                undo = partial(os.environ.pop, name, None) if old is None else partial(_put, name, os.fsdecode(old))
                # Not the values: they may be secrets, and this text ends up in CI logs.
                what = "set" if old is None else "removed" if new is None else "changed"
                yield Change(name, f"os.environ[{name!r}] was {what}", False, undo)

    def _changed_settings(self) -> Iterator[Change]:
        for label, new in _settings().items():
            if (old := self._settings.get(label, new)) != new:
                undo = partial(getattr(sys.modules["torch"]._C, _SETTINGS[label][1]), old)
                yield Change(label, f"{label} was {old} and is now {new}", False, undo)

    def _changed_attributes(self) -> Iterator[Change]:
        for label, (owner, before) in list(self._namespaces.items()):
            now = dict(vars(owner))
            for name in _differing(before, now):
                old, new = before.get(name, _ABSENT), now.get(name, _ABSENT)
                if _matters(owner, name, old, new):
                    undo = partial(delattr, owner, name) if old is _ABSENT else partial(setattr, owner, name, old)
                    what = "was deleted" if new is _ABSENT else f"is now {_show(new)}"
                    yield Change(f"{label}.{name}", f"{label}.{name} {what}", True, undo)


def _raw_environment() -> dict[Any, Any]:
    """The dict behind os.environ: copying it is one step, and a hundred times quicker."""
    raw: dict[Any, Any] = getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]
    return raw


def _put(name: str, value: str) -> None:
    os.environ[name] = value


def _settings() -> dict[str, object]:
    found = {}
    if (native := getattr(sys.modules.get("torch"), "_C", None)) is not None:
        for label, (getter, _) in _SETTINGS.items():
            with suppress(AttributeError, RuntimeError):  # an older torch; the two TF32 interfaces mixed
                found[label] = getattr(native, getter)()
    return found


def _owners() -> Iterator[tuple[str, object]]:
    for name in _MODULES:
        if (module := sys.modules.get(name)) is not None:
            yield name, module
    for name, classes in _CLASSES.items():
        if (module := sys.modules.get(name)) is not None:
            yield from ((f"{name}.{each}", vars(module)[each]) for each in classes if each in vars(module))


def _differing(before: Mapping[Any, object], now: Mapping[Any, object]) -> list[Any]:
    if len(before) == len(now) and all(map(is_, before.values(), now.values())):
        return []
    return [name for name in {**before, **now} if before.get(name, _ABSENT) is not now.get(name, _ABSENT)]


def _carry_over(before: Mapping[Any, object], now: Mapping[Any, object], into: dict[Any, Any]) -> None:
    for name in _differing(before, now):
        if name in now:
            into[name] = now[name]
        else:
            into.pop(name, None)


def _matters(owner: object, name: str, old: object, new: object) -> bool:
    if isinstance(owner, ModuleType):  # a new name in a module is a lazy import or a cache
        return old is not _ABSENT and (callable(old) or name in _SWITCHES)
    if old is _ABSENT:
        return any(name in vars(base) for base in type.mro(owner)[1:]) and callable(new)  # type: ignore[arg-type]
    return callable(old) or isinstance(old, classmethod | property)


def _show(value: object) -> str:
    if isinstance(value, FunctionType):
        code = value.__code__
        return f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})"
    return repr(value)[:100]
