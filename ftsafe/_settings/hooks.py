"""Which of a layer's forward hooks a request fires.

Two requests that hook one layer from the same line each fire their own hook only. One that has none there fires both,
as on stock, unless the hooks are private: those of an `isolated` block, and those that a shim names.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any
from weakref import ref

from ftsafe._libraries import is_from_a_library
from ftsafe._settings.callers import callers, is_being_built
from ftsafe._settings.flows import Chain, Flow, block_of, chain_for, clock, flows_here, own_flow

private: set[tuple[str, str]] = set()
"""The functions whose hooks serve one operation, each with its module."""


class _Hook:
    def __init__(self, chain: Chain, site: object, is_private: bool) -> None:
        self.chain, self.site, self.is_private = chain, site, is_private
        self.stamp = next(clock)

    def add(self, handle: Any) -> None:
        known[handle.id] = self
        _tables[handle.id] = ref(handle.hooks_dict_ref(), partial(_forget, known, _tables, handle.id))
        if (block := block_of(self.chain)) is not None:
            block.at_the_end["hook", handle.id] = lambda _: handle.remove()

    def owner(self) -> Flow | None:
        """A hook that outlasts a worker is its request's. One that outlasts all requests is for everyone."""
        return next((flow for flow in self.chain if flow.is_open), None)

    def is_own_for(self, here: Chain) -> bool:
        if (owner := self.owner()) is not None:
            return owner in here
        if self.chain:
            return True
        # The main thread's own is inherited by the work that it hands off afterwards.
        jobs = [flow for flow in here if not flow.is_block]
        return not jobs or self.stamp < jobs[-1].began

    def is_anyones(self) -> bool:
        return bool(self.chain) and self.owner() is None


known: dict[int, _Hook] = {}
"""By the id of its handle."""
_tables: dict[int, Any] = {}


def about_to_be_added(module_class: type) -> _Hook | None:
    """Return the record for a hook, or None for a library's or a constructor's, which is a part of the model."""
    frames = (each for each in callers() if not each.f_code.co_name.startswith("register_forward"))
    frame = next(frames, None)
    if frame is None or is_from_a_library(home := frame.f_globals.get("__name__")) or is_being_built(module_class):
        return None
    chain = chain_for("hooks")
    is_private = block_of(chain) is not None or (home, frame.f_code.co_name) in private
    return _Hook(chain, (frame.f_code, frame.f_lineno), is_private)


def forget_hook(key: int) -> None:
    _forget(known, _tables, key, None)


def _forget(known: dict[int, _Hook], tables: dict[int, Any], key: int, _: object) -> None:
    known.pop(key, None)
    tables.pop(key, None)


def among(keys: Iterable[int]) -> dict[int, _Hook]:
    return {key: hook for key in keys if (hook := known.get(key))}


def hidden_among(hooks: dict[int, _Hook]) -> list[int]:
    """Return those of one layer's hooks that the caller does not fire."""
    if len(hooks) < 2 and not any(hook.is_private for hook in hooks.values()):
        return []
    own_flow()
    here = flows_here()
    own = {key for key, hook in hooks.items() if hook.is_own_for(here)}
    sites = {hooks[key].site for key in own if not hooks[key].is_anyones() and (hooks[key].chain or not here)}
    return [key for key, hook in hooks.items() if key not in own and (hook.is_private or hook.site in sites)]
