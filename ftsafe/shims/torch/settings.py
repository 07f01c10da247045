"""A request seeds, sets the default dtype or hooks a layer, and another does the same before it has made its calls."""

from operator import attrgetter
from types import ModuleType
from typing import Any

from ftsafe._overrides.propagation import follow_async_workers
from ftsafe._patching.patch import Function, Patch
from ftsafe._settings.flows import follow_flows
from ftsafe._settings.host_seeds import keep_numpys_seed, keep_pythons_seed, keep_scipys_seed

_SEEDERS = {"random": ("manual_seed", "seed"), "cuda.random": ("manual_seed", "manual_seed_all", "seed", "seed_all")}


def apply(module: ModuleType, patch: Patch) -> None:
    if module.__name__ == "torch":
        follow_flows(patch)
        keep_pythons_seed(patch)
        _keep_torchs(module, patch)
    elif module.__name__ == "numpy.random":
        keep_numpys_seed(module, patch)
    elif module.__name__.startswith("scipy."):
        keep_scipys_seed(module, patch)
    else:
        follow_async_workers()


def _keep_torchs(torch: ModuleType, patch: Patch) -> None:
    from ftsafe._settings import hooks, process_wide, torchs
    from ftsafe._torch.eager import unless_compiling
    from ftsafe._torch.hook_lock import hook_lock

    def noting(register: Function) -> Function:
        def register_own(*args: Any, **kwargs: Any) -> Any:
            hook = hooks.about_to_be_added(torch.nn.Module)
            with hook_lock:  # or a call could fire it before it is known whose it is
                handle = register(*args, **kwargs)
                if hook is not None:
                    hook.add(handle)
            return handle

        return register_own

    def forgetting(remove: Function) -> Function:
        def remove_own(handle: Any) -> None:
            remove(handle)
            hooks.forget_hook(handle.id)

        return remove_own

    for path, names in _SEEDERS.items():
        torchs.keep_seeds(patch, attrgetter(path)(torch), names)
    torchs.keep_default_dtype(patch)
    process_wide.make_blocks_of_flags(patch)
    process_wide.make_blocks_of_variables(patch)
    for kind in ("forward_hook", "forward_pre_hook"):
        patch.wrap(torch.nn.Module, f"register_{kind}", unless_compiling(noting))
        patch.redirect(torch.nn.modules.module, f"register_module_{kind}", unless_compiling(noting))
    patch.wrap(torch.utils.hooks.RemovableHandle, "remove", unless_compiling(forgetting))
