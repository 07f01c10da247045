"""A replica for each thread, over the same weights."""

import copy
from typing import Any, Generic, TypeVar

from torch.nn import Module

from ftsafe._code.resolver import own_attributes
from ftsafe._models.blocks import alone_in
from ftsafe._models.contents import ATOMS
from ftsafe._models.replica import Plan, is_tokenizer, replicate
from ftsafe._models.replica_sets import replica_sets
from ftsafe._models.tree import Tree, is_pipeline
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._torch import names

Original = TypeVar("Original")


class PerThread(Generic[Original]):
    def __init__(self, original: Original) -> None:
        self._original = original

    def get(self) -> Original:
        """Return the calling thread's replica.

        It is made on first use, and made again if an `exclusive` block has since changed the original in a way that
        shared weights do not show: its layers, its buffers, its mode or where its weights live.
        """
        original, replica_set = self._original, replica_sets[self._original]
        mine = replica_set.this_thread
        if getattr(mine, "version", None) is not replica_set.version:
            with alone_in(original, what="per_thread().get()"):
                if getattr(mine, "shape", None) != (shape := _shape_of(original)):
                    mine.replica = copy.deepcopy(original) if is_tokenizer(type(original)) else replicate(original)
                    replica_set.adopt(original, mine.replica)
                mine.shape, mine.version = shape, replica_set.version
        replica: Original = mine.replica
        return replica


def per_thread(original: Original, /) -> PerThread[Original]:
    """Give each thread that calls `.get()` its own replica of a module, pipeline, tokenizer or plain object.

    Replicas share the original's weights, and each is freed with its thread. Raises TypeError, with the reason, for
    what cannot be replicated.
    """
    kind = type(original)
    if replica_sets.get(original) is None and not is_tokenizer(kind):
        if kind.__module__ == "builtins" or isinstance(original, type) or not kind.__weakrefoffset__:
            raise TypeError(
                "per_thread() takes an instance of a Python class that allows weak references, such as a torch "
                f"module, pipeline or tokenizer, not {kind.__name__}"
            )
        with alone_in(original, what="per_thread()"):
            Plan(original)
    return PerThread(original)


def _shape_of(original: Any) -> list[object]:
    tree = Tree(original)
    shape: list[object] = [*map(id, tree.owners), *map(type, tree.hooks)]
    if not (isinstance(original, Module) or is_pipeline(original) or is_tokenizer(type(original))):
        shape += [value if type(value) in ATOMS else id(value) for value in own_attributes(original).copy().values()]
    for module in tree.modules:
        shape += [id(module), module.training]
        shape += [_place_of(weight) for weight in getattr(module, names.PARAMETERS).values() if weight is not None]
        shape += [
            (_place_of(buffer), buffer.is_inference() or getattr(buffer, names.VERSION))
            for name, buffer in getattr(module, names.BUFFERS).items()
            if buffer is not None and name not in getattr(module, names.TRANSIENT_BUFFERS)
        ]
    return shape


def _place_of(tensor: Any) -> object:
    try:
        return tensor.dtype, tensor.device, tensor.shape, tensor.data_ptr()
    except RuntimeError as error:  # sparse tensors and wrapper subclasses have no storage of their own
        pass_on_interruption(error)
        return tensor.dtype, tensor.device, tensor.shape, id(tensor)
