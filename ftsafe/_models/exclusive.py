"""The opt-in side of the model lock. Both functions work with or without `install()`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from time import monotonic
from typing import Any

from torch.nn import Module

from ftsafe._models.access_sets import Tree, access_of_block, is_pipeline, top_modules, writes
from ftsafe._models.calls import Exclusive, alone_in, models
from ftsafe._models.in_flight import drain
from ftsafe._models.interceptors import Interceptor, add_interceptors, remove_interceptors
from ftsafe._models.replica_sets import ReplicaSet, replica_sets_overlapping


def exclusive(model: Any, /, *others: Any, timeout: float = 600) -> AbstractContextManager[None]:
    """Keep other threads' calls out of a module or pipeline, and out of its replicas, until the block ends.

    Calls in flight end first. Blocks nest, and the owner may call the model, as may work wrapped in `ftsafe.carry`
    inside the block. Raises TimeoutError if other threads keep the model for `timeout` seconds.
    """
    for each in (model, *others):
        _check_model(each, "exclusive")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise ValueError(f"timeout is a number of seconds, not {timeout!r}")
    return _exclusive((model, *others), timeout)


def takes_turns(model: Any, /, **options: Any) -> list[str]:
    """Return why calls of a module or pipeline with these keyword arguments run one at a time; empty if they don't."""
    _check_model(model, "takes_turns")
    entries = ("forward", "generate", "encode", "decode") if isinstance(model, Module) else ("__call__",)
    tree = Tree(model)
    found = (writes(tree, model, entry, options) for entry in entries if hasattr(type(model), entry))
    return sorted({write.reason for each in found for write in each})


@contextmanager
def _exclusive(originals: tuple[Any, ...], timeout: float) -> Iterator[None]:
    what, deadline = f"ftsafe.exclusive({type(originals[0]).__name__})", monotonic() + timeout

    def claim_on(targets: Sequence[Any]) -> Exclusive:
        claim = Exclusive(models, access_of_block(*targets), what)
        claim.timeout, claim.deadline = timeout, deadline
        drain(_intercept(targets), claim)
        return claim

    with ExitStack() as held:
        held.enter_context(claim_on(originals))
        replica_sets = replica_sets_overlapping(*originals)  # nobody can make a replica while the original is held
        if replicas := [replica for replica_set in replica_sets for replica in replica_set.replicas()]:
            held.enter_context(claim_on(replicas))
        _mark_changed(replica_sets)  # from here on, get() waits for the end of the block
        held.callback(lambda: _mark_changed(replica_sets + replica_sets_overlapping(*originals)))
        yield


@contextmanager
def alone_in_any(*targets: Any, what: str) -> Iterator[None]:
    """`alone_in` that also keeps calls out of plain modules, and leaves those as it found them."""
    claim, interceptors = alone_in(*targets, what=what), _intercept(targets)
    try:
        drain(interceptors, claim)
        with claim:
            yield
    finally:
        remove_interceptors(interceptors)


def _mark_changed(replica_sets: list[ReplicaSet]) -> None:
    for replica_set in replica_sets:
        replica_set.version = object()


def _intercept(targets: Sequence[Any]) -> list[Interceptor]:
    return [each for target in targets for module in top_modules(target) for each in add_interceptors(module)]


def _check_model(model: Any, caller: str) -> None:
    if not isinstance(model, Module) and not is_pipeline(model):
        raise TypeError(f"{caller}() takes a torch module or a pipeline, not {type(model).__name__}")
