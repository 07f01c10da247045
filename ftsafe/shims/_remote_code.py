"""Custom code is copied into the modules cache in place, and then imported from there. Loads of it take turns."""

from types import ModuleType
from typing import Any

from ftsafe._overrides.propagation import InheritedBlock
from ftsafe._patching.patch import Function, Patch
from ftsafe._sync.lock import EXCLUSIVE, Lock
from ftsafe._sync.stalls import downloads

# One lock for all of it: local folders of one name share a place in the cache, and so do transformers and diffusers.
_cache = Lock("the cache of custom code")


def apply(module: ModuleType, patch: Patch) -> None:
    for name in ("get_class_from_dynamic_module", "get_cached_module_file", "get_class_in_module"):
        patch.redirect(module, name, _alone)


def _alone(stock: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with InheritedBlock(_cache, EXCLUSIVE, f"{stock.__name__}()") as claim:
            claim.on_close(lambda: downloads.pop(claim, None))
            downloads[claim] = True
            return stock(*args, **kwargs)

    return call
