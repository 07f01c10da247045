"""The first call fills the processor's bias in place, starting from zeros, and a second first call zeroes it again.

The tables are built aside, and the shared processor only ever gets finished ones.
"""

from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect

_IS_READY = "prepared_bias_variables"


def apply(module: ModuleType, patch: Patch) -> None:
    processor = module.SequenceBiasLogitsProcessor
    expect(processor, "_prepare_bias_variables", _IS_READY)
    patch.wrap(processor, "_prepare_bias_variables", _published_when_done)


class _Draft:
    """Reads as the processor does, and keeps what is stored on it."""

    __slots__ = ("__dict__", "_original")

    def __init__(self, original: object) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _published_when_done(prepare: Function) -> Function:
    def prepare_aside(self: Any, /, *args: Any, **kwargs: Any) -> None:
        draft = _Draft(self)
        prepare(draft, *args, **kwargs)
        for name in sorted(vars(draft), key=lambda name: name == _IS_READY):
            setattr(self, name, getattr(draft, name))

    return prepare_aside
