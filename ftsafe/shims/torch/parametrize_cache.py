"""`parametrize.cached()` turns on one cache for the whole process, so other threads read stale weights.

Its readers are closures that each parametrized module makes for itself, out of a redirection's reach. So while some
request is inside a block, the two globals hold objects that answer for the calling request.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Function, Patch, expect, expect_parameters
from ftsafe._sync.request import WhileInUse, lookup
from ftsafe._torch import names
from ftsafe._torch.eager import unless_compiling

_KEY = "parametrization cache"


class _RequestsCache:
    """Plays both `_cache_enabled` and `_cache`."""

    def __init__(self, stock_blocks: int) -> None:
        self.stock_blocks = stock_blocks

    def __add__(self, step: int) -> "_RequestsCache":
        """A stock block, begun before the shim or after it, counts itself in and out."""
        return _RequestsCache(self.stock_blocks + step)

    def __sub__(self, step: int) -> "_RequestsCache":
        return self + -step

    def __bool__(self) -> bool:
        return lookup(_KEY) is not None

    def get(self, key: object) -> Any:
        return lookup(_KEY, {}).get(key)

    def __setitem__(self, key: object, tensor: object) -> None:
        lookup(_KEY, {})[key] = tensor


class _RequestAwareGlobals(WhileInUse):
    def __init__(self, module: ModuleType) -> None:
        super().__init__()
        self._namespace = vars(module)

    def put_in_place(self) -> None:
        self._namespace[names.PARAMETRIZE_CACHE] = self._namespace[names.PARAMETRIZE_DEPTH] = _RequestsCache(
            self._namespace[names.PARAMETRIZE_DEPTH]
        )

    def take_away(self) -> None:
        self._namespace.update(
            {
                names.PARAMETRIZE_DEPTH: self._namespace[names.PARAMETRIZE_DEPTH].stock_blocks,
                names.PARAMETRIZE_CACHE: {},
            }
        )


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "cached", names.PARAMETRIZE_CACHE, names.PARAMETRIZE_DEPTH)
    expect_parameters(module, "cached")
    expect(module, names.PARAMETRIZE_READER, names.PARAMETRIZE_CACHE, names.PARAMETRIZE_DEPTH, "get")
    request_aware_globals = _RequestAwareGlobals(module)

    def per_request(stock: Function) -> Function:
        @contextmanager
        def cached() -> Iterator[None]:
            with Overrides({_KEY: lookup(_KEY, {})}) as scope:  # a nested block shares the outer one's cache
                request_aware_globals.use_for(scope)
                yield

        return cached

    patch.redirect_context(module, "cached", unless_compiling(per_request))
