"""`truncate_embeddings` stores a width on the model for a block. The store goes to a value of the request's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ftsafe._code.resolver import class_attribute
from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._settings.attributes import OwnValue

_WIDTH = "truncate_dim"


def apply(module: ModuleType, patch: Patch) -> None:
    kind = module.SentenceTransformer
    name = "truncate_embeddings" if hasattr(kind, "truncate_embeddings") else "truncate_sentence_embeddings"
    expect(kind, name, _WIDTH)
    patch.redirect_context(kind, name, _with_own_width)


def _with_own_width(stock: Function) -> Function:
    @contextmanager
    def truncate(model: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        if not hasattr(type(class_attribute(type(model), _WIDTH)), "__set__"):  # a subclass may keep it elsewhere
            OwnValue.put_on(type(model), _WIDTH)
        with Overrides({(id(model), _WIDTH): getattr(model, _WIDTH)}), stock(model, *args, **kwargs):
            yield

    return truncate
