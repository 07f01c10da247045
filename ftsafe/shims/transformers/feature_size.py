"""These calls change the extractor's `feature_size` while they pad, so each runs on a shallow copy of it.

A subclass, or an object with a method of its own, takes turns: a copy could lose its state or run its finalizer.
"""

from copy import copy
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.object_locks import locked

_SWAPPERS = {
    "feature_extraction_dia": ("DiaFeatureExtractor", "__call__"),
    "feature_extraction_speecht5": ("SpeechT5FeatureExtractor", "_process_audio"),
    "processing_speecht5": ("SpeechT5Processor", "pad"),
}


def apply(module: ModuleType, patch: Patch) -> None:
    name, method = _SWAPPERS[module.__name__.rpartition(".")[2]]
    expect(getattr(module, name), method, "feature_size")
    patch.wrap(getattr(module, name), method, _on_a_copy)


def _on_a_copy(method: Function) -> Function:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        extractor = vars(self).get("feature_extractor", self)
        if not (_is_plain(self) and _is_plain(extractor)):
            with locked(extractor):
                return method(self, *args, **kwargs)
        own = copy(self)
        if extractor is not self:
            own.feature_extractor = copy(extractor)
        return method(own, *args, **kwargs)

    return call


def _is_plain(value: object) -> bool:
    kind = type(value)
    return kind.__module__.startswith("transformers.") and not any(
        callable(getattr(kind, name, None)) for name in vars(value).copy()
    )
