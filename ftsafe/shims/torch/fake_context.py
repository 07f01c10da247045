"""What `torch.library.get_ctx` returns inside a fake kernel is a module global. Each thread gets its own."""

import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect, expect_parameters, innermost
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled


class _Own(threading.local):
    getter: Function | None = None


def apply(torch: ModuleType, patch: Patch) -> None:
    module, own = names.find(names.FAKE_KERNELS), _Own()
    expect(module, "set_ctx_getter", "global_ctx_getter")
    expect_parameters(module, "set_ctx_getter", "ctx_getter")
    expect(torch.library, "get_ctx", "global_ctx_getter")

    def on_this_thread(ctx_getter: Function) -> Iterator[None]:
        outer, own.getter = own.getter, ctx_getter
        try:
            yield
        finally:
            own.getter = outer

    def own_first(stock: Function) -> Function:
        @never_compiled
        def get_ctx(*args: Any, **kwargs: Any) -> Any:
            return (own.getter or stock)(*args, **kwargs)

        return get_ctx

    patch.redirect_function(innermost(torch.library, "get_ctx"), own_first)
    patch.redirect_function(innermost(module, "set_ctx_getter"), lambda _: on_this_thread)
