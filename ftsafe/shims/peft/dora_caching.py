"""`with DoraCaching():` swaps a module flag. It becomes the thread's own; calling the object still sets it for all."""

from types import ModuleType
from typing import Any

from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Patch, expect
from ftsafe._sync.request import block_with

_FLAG = "ENABLE_DORA_CACHING"


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module.DoraCaching, "__enter__", _FLAG, "dora", "enabled")
    stock_exit = module.DoraCaching.__exit__

    def __enter__(self: Any) -> None:
        Overrides({(_FLAG, id(self)): True}).__enter__().override(module.dora, _FLAG, self.enabled)

    def __exit__(self: Any, *exc_info: object) -> None:
        if (scope := block_with((_FLAG, id(self)))) is not None:
            scope.close()
        elif self.prev_value is not None:  # entered before the shim was on
            stock_exit(self, *exc_info)

    # Not `wrap`: a block that is open at uninstall must still end through this __exit__.
    patch.set(module.DoraCaching, "__enter__", __enter__)
    patch.set(module.DoraCaching, "__exit__", __exit__)
