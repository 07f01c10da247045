"""Patch a class and all its subclasses, those defined later included."""

from collections.abc import Callable, Collection
from typing import Any
from weakref import ref

from ftsafe._patching.patch import Patch


def for_each_subclass(patch: Patch, base: type, visit: Callable[[type], None], leave_out: Collection[type]) -> None:
    """Call `visit` once for `base`, for each subclass and for each of their mixins, until `patch` is undone."""
    visited: dict[int, ref[type]] = {}
    own_hook = vars(base).get("__init_subclass__")

    def visit_with_mixins(kind: type) -> None:
        for holder in kind.__mro__:
            if holder not in leave_out and (key := id(holder)) not in visited:
                mark = ref(holder, lambda _, key=key: visited.pop(key, None))  # type: ignore[misc]
                if visited.setdefault(key, mark) is mark:
                    visit(holder)

    def init_subclass(kind: type, /, **options: Any) -> None:
        if own_hook is None:
            super(base, kind).__init_subclass__(**options)  # type: ignore[arg-type]
        else:
            own_hook.__func__(kind, **options)
        visit_with_mixins(kind)

    patch.set(base, "__init_subclass__", classmethod(init_subclass))
    existing = [base]
    for kind in existing:
        visit_with_mixins(kind)
        existing += type.__subclasses__(kind)
