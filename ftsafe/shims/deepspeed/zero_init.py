"""`zero.Init` replaces torch's factories and the constructor of every module class, and counts its blocks in a global.

The replacements become overrides of the outermost block. Blocks take turns, since they share that count, and the
collectives in them must come in the same order on every rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.propagation import InheritedBlock
from ftsafe._overrides.proxies import ABSENT, unproxied
from ftsafe._overrides.rewrite import Stores, rewritten
from ftsafe._patching.block_classes import Block, redirect_block_class
from ftsafe._patching.patch import Function, Patch, expect, innermost, mentions
from ftsafe._patching.redirect import unredirected
from ftsafe._sync.lock import EXCLUSIVE, Lock
from ftsafe._sync.request import block_with
from ftsafe._torch.default_dtype import warm_device_constructors

_KEY = "DeepSpeed's zero.Init"
_turns = Lock(_KEY)
_FACTORIES = {"__new__", "tensor", "empty", "zeros", "ones", "full", "arange", "eye", "randn", "register_parameter"}
_CONSTRUCTORS = {"__init__", "__init_subclass__", "apply"}
_STORES = {
    "patch_init_and_builtins": _CONSTRUCTORS,
    "unpatch_init_and_builtins": _CONSTRUCTORS,
    "_add_tensor_creation_wrappers": _FACTORIES,
    "_remove_tensor_creation_wrappers": _FACTORIES,
}


class _StoresWithoutHooks(Stores):
    def getattr(self, owner: object, name: str, default: Any = ABSENT) -> Any:
        # That hook would be every thread's. Without it DeepSpeed replaces `register_parameter`, as on an older torch.
        is_hook = name == "register_module_parameter_registration_hook" and default is None
        return None if is_hook else super().getattr(owner, name, default)


def apply(module: ModuleType, patch: Patch) -> None:
    kind = module.InsertPostInitMethodToModuleSubClasses
    expect(kind, "__enter__", "patch_init_and_builtins")
    expect(kind, "patch_init_and_builtins", "__init__", "_add_tensor_creation_wrappers")
    for name, factory in vars(module).copy().items():  # a load may be what imports it
        if name.startswith("_orig_torch_"):
            setattr(module, name, unproxied(factory))
    open_blocks: list[object] = []

    @contextmanager
    def outermost(instance: object, stock: Block) -> Iterator[Any]:
        warm_device_constructors()
        with InheritedBlock(_turns, EXCLUSIVE, "zero.Init()"), Overrides({_KEY: True}) as scope:
            open_blocks.append(instance)
            scope.on_close(lambda: open_blocks.remove(instance))
            with stock as value:
                yield value

    def in_the_block(name: str) -> None:
        twin = rewritten(unredirected(innermost(kind, name)), _STORES[name] & mentions(kind, name))

        def storing(stock: Function) -> Function:
            def store(instance: object) -> None:
                if isinstance(scope := block_with(_KEY), Overrides):
                    twin(_StoresWithoutHooks(scope, twin), instance)
                elif instance not in open_blocks:  # `deepspeed.initialize` suspends whichever block is open
                    stock(instance)

            return store

        patch.redirect(kind, name, storing)

    for name in _STORES:
        in_the_block(name)
    redirect_block_class(
        patch, kind, lambda each, stock: outermost(each, stock) if each.enabled and not block_with(_KEY) else stock
    )
