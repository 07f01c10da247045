"""A block whose overrides of module and class attributes only its own request can see."""

from collections.abc import Hashable
from types import ModuleType
from typing import Any, Self

from ftsafe._overrides.flags import flag_key, redirect_readers
from ftsafe._overrides.propagation import follow_async_workers, propagation_hooks
from ftsafe._overrides.proxies import ABSENT, proxy_behind, proxy_for
from ftsafe._sync.generators import follow_generator
from ftsafe._sync.request import Scope, WhileInUse, lookup


class Overrides(Scope):
    """Use once, as `with Overrides() as scope: scope.override(torch, "linspace", mine)`.

    For plain per-request values, pass a dict and read it with `request.lookup`.
    """

    def __enter__(self) -> Self:
        self._keys: dict[tuple[int, str], Hashable] = {}
        try:
            self.open()
            propagation_hooks.use_for(self)
            follow_generator(self)
            if self.in_other_threads:
                follow_async_workers()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def override(self, owner: object, name: str, value: object) -> None:
        """Make `owner.name` be `value` for this request. `owner` is a module or a class."""
        if not self.is_open:  # a forked child has closed the scopes of threads that it lacks
            return
        key = self._keys.get((id(owner), name))
        if key is None:
            key = self._keys[id(owner), name] = self._make_room(owner, name)
        self.values[key] = value

    def _make_room(self, owner: object, name: str) -> Hashable:
        if isinstance(owner, ModuleType) and not _takes_a_proxy(owner, vars(owner).get(name)):
            redirect_readers(owner, name, self)
            return flag_key(owner, name)
        with WhileInUse.lock:
            proxy = proxy_for(owner, name)
            proxy.use_for(self)
        return proxy


def read(owner: object, name: str, default: Any = ABSENT) -> Any:
    """`getattr` as the calling request would see it if its overrides were really in place.

    An override that calls the value it replaced must get that value from here: the proxy would call it back.
    """
    value = getattr(owner, name) if default is ABSENT else getattr(owner, name, default)
    if (proxy := proxy_behind(value)) is not None and isinstance(owner, type | ModuleType):
        return lookup(proxy, proxy.covered)
    return value


def _takes_a_proxy(module: ModuleType, value: object) -> bool:
    """A class has to stay one for bystanders. But `torch` is too hot to be given flags, so a proxy must do there."""
    return callable(value) and (not isinstance(value, type) or module.__name__ == "torch")
