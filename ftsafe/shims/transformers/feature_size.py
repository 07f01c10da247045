"""These calls change the extractor's `feature_size` while they pad, so each runs on a shallow copy of it."""

from copy import copy
from types import ModuleType
from typing import Any

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Function, Patch, mentions

_SWAPPERS = {
    "feature_extraction_dia": ("DiaFeatureExtractor", "__call__"),
    "feature_extraction_speecht5": ("SpeechT5FeatureExtractor", "_process_audio"),
    "processing_speecht5": ("SpeechT5Processor", "pad"),
}


def apply(module: ModuleType, patch: Patch) -> None:
    name, method = _SWAPPERS[module.__name__.rpartition(".")[2]]
    if "feature_size" not in mentions(getattr(module, name), method):
        raise NotNeeded(f"{name} does not swap feature_size in this version")
    patch.wrap(getattr(module, name), method, _on_a_copy)


def _on_a_copy(method: Function) -> Function:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = copy(self)
        if "feature_extractor" in vars(own):
            own.feature_extractor = copy(own.feature_extractor)
        return method(own, *args, **kwargs)

    return call
