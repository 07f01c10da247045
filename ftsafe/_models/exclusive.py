"""The opt-in side of the model gate. Both functions work with or without `install()`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch.nn import Module

from ftsafe._models.access_sets import Tree, is_pipeline, top_modules, writes
from ftsafe._models.calls import alone_in
from ftsafe._models.in_flight import drain
from ftsafe._models.interceptors import add_interceptors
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
def _exclusive(models: tuple[Any, ...], timeout: float) -> Iterator[None]:
    with ExitStack() as held:
        held.enter_context(_emptied(models, timeout))
        replica_sets = replica_sets_overlapping(
            *models
        )  # no other thread can make a replica while the original is held
        if replicas := tuple(replica for replica_set in replica_sets for replica in replica_set.replicas()):
            held.enter_context(_emptied(replicas, timeout))
        _mark_changed(replica_sets)  # from here on, get() waits for the end of the block
        held.callback(lambda: _mark_changed(replica_sets + replica_sets_overlapping(*models)))
        yield


def _mark_changed(replica_sets: list[ReplicaSet]) -> None:
    for replica_set in replica_sets:
        replica_set.version = object()


def _emptied(models: tuple[Any, ...], timeout: float) -> AbstractContextManager[None]:
    # Before the claim: a call that met no interceptor at the top will meet those further in.
    drain(
        [interceptor for model in models for module in top_modules(model) for interceptor in add_interceptors(module)],
        timeout,
    )
    what = f"ftsafe.exclusive({type(models[0]).__name__})"
    return alone_in(*models, what=what, is_explicit=True, timeout=timeout)


def _check_model(model: Any, caller: str) -> None:
    if not isinstance(model, Module) and not is_pipeline(model):
        raise TypeError(f"{caller}() takes a torch module or a pipeline, not {type(model).__name__}")
