"""`release_memory` calls `gc.collect()`, which does nothing while another thread is collecting.

The caller's garbage then survives, and the device cache is emptied too early to get its memory back. The call is
in `clear_device_cache`, which `Accelerator.free_memory` and `find_executable_batch_size` use as well.
"""

from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "clear_device_cache", "gc", "collect")
    patch.redirect(module, "clear_device_cache", _really_collecting)


def _really_collecting(original: Function) -> Function:
    def clear_device_cache(garbage_collection: bool = False, *args: Any, **kwargs: Any) -> Any:
        if garbage_collection:
            from ftsafe._process.garbage import collect

            collect()
        return original(False, *args, **kwargs)

    return clear_device_cache
