"""The settings that a tokenizer keeps on itself: its sides and, if it is multilingual, its language and task.

A language is kept in several attributes and in the backend's post-processor, which are set as one.
"""

from types import FunctionType
from typing import Any

from ftsafe._code.reach import reach
from ftsafe._code.resolver import class_attribute
from ftsafe._settings.attributes import Place
from ftsafe._settings.callers import Spelling

SIDES = frozenset({"padding_side", "truncation_side"})
ATTRIBUTES = frozenset({"src_lang", "tgt_lang", "target_lang", "language", "task", "predict_timestamps"})
SETTERS = frozenset(
    {"set_prefix_tokens", "set_src_lang_special_tokens", "set_tgt_lang_special_tokens", "set_target_lang"}
)
LANGUAGE = Spelling("a tokenizer's language", ATTRIBUTES)


def has_language(kind: type) -> bool:
    return any(hasattr(kind, name) for name in SETTERS)


def concerns_language(name: str, method: FunctionType) -> bool:
    return not (ATTRIBUTES | SETTERS).isdisjoint((name, *method.__code__.co_names))


class PostProcessor(Place):
    """A call that has its own is lent a spare backend, and so runs beside the others."""

    is_derived = True

    def __init__(self, tokenizer: Any, lease: Any) -> None:
        super().__init__(tokenizer, "post-processor")
        self._lease = lease

    def read(self) -> Any:
        return self.owner()._tokenizer.post_processor

    def write(self, value: Any) -> None:
        self.owner()._tokenizer.post_processor = value

    def split(self) -> None:
        self._lease.has_languages = True


def places_of_language(tokenizer: Any, lease: Any, backend: Any) -> list[Place]:
    kind = type(tokenizer)
    stored = {store.path[0] for name in SETTERS for store in reach(kind, name).stores if len(store.path) == 1}
    names = {*stored, *ATTRIBUTES, *(f"_{name}" for name in ATTRIBUTES)} & vars(tokenizer).keys()
    plain = [name for name in names if not isinstance(class_attribute(kind, name), property)]
    return [
        *(Place(tokenizer, name) for name in plain),
        *([] if backend is None else [PostProcessor(tokenizer, lease)]),
    ]
