"""The language and task that multilingual tokenizers keep on themselves.

A method that sets them and reads them back is one call. But `tokenizer.src_lang = ...` and a later call are two, and
setting a language for every thread is a correct use too. So that gap cannot be closed, only noticed.
"""

import sys
from contextvars import ContextVar
from traceback import walk_stack
from types import FunctionType
from typing import Any
from weakref import ref

from ftsafe._errors import warn
from ftsafe._patching.side_table import SideTable

ATTRIBUTES = frozenset({"src_lang", "tgt_lang", "target_lang", "language", "task"})
SETTERS = frozenset(
    {"set_prefix_tokens", "set_src_lang_special_tokens", "set_tgt_lang_special_tokens", "set_target_lang"}
)


class _Choice:
    """A value that a request has set, until the first call that it or its workers make."""

    def __init__(self, tokenizer: object, name: str) -> None:
        self.tokenizer, self.name, self.value = ref(tokenizer), name, getattr(tokenizer, name, None)
        self.is_pending = True


_choices: ContextVar[tuple[_Choice, ...]] = ContextVar("ftsafe languages", default=())
_warned = SideTable[list[str]](list)


def has_language(kind: type) -> bool:
    return any(hasattr(kind, name) for name in SETTERS)


def concerns_language(name: str, method: FunctionType) -> bool:
    return not (ATTRIBUTES | SETTERS).isdisjoint((name, *method.__code__.co_names))


def note_choice(tokenizer: object, name: str) -> None:
    """Call after an assignment, before other threads can change the tokenizer."""
    kept = [each for each in _choices.get() if each.is_pending and each.tokenizer() is not None]
    kept = [each for each in kept if each.tokenizer() is not tokenizer or each.name != name]
    # What a constructor sets is a default, and no request's wish.
    if all(frame.f_code.co_name != "__init__" for frame, _ in walk_stack(sys._getframe())):
        kept.append(_Choice(tokenizer, name))
    _choices.set(tuple(kept))


def check_choices(tokenizer: Any) -> None:
    """Call at the end of a call, before other threads can change the tokenizer."""
    for choice in _choices.get():
        if choice.is_pending and choice.tokenizer() is tokenizer:
            choice.is_pending = False
            if (found := getattr(tokenizer, choice.name, None)) != choice.value and not _warned[tokenizer]:
                _warned[tokenizer].append(choice.name)
                warn(
                    f"This request set {choice.name} to {choice.value!r} on a shared {type(tokenizer).__name__}, but "
                    f"another set it to {found!r} before this call, which used that. Set it on, and call, "
                    "`ftsafe.per_thread(tokenizer).get()`."
                )
