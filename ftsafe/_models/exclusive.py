"""The opt-in side of the model lock. These functions work with or without `install()`."""

import _thread
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from time import monotonic
from typing import Any

from torch.nn import Module

from ftsafe._models import facts
from ftsafe._models.blocks import Exclusive, SameVersion, alone_in, versions_of
from ftsafe._models.calls import models
from ftsafe._models.history import histories
from ftsafe._models.in_flight import drain
from ftsafe._models.interceptors import Interceptor, add_interceptors, covers_every_module, remove_interceptors
from ftsafe._models.replica_sets import ReplicaSet, replica_sets_overlapping
from ftsafe._models.tree import Tree, is_pipeline, top_modules
from ftsafe._overrides.decorators import Decorating
from ftsafe._overrides.propagation import ExplicitBlock
from ftsafe._sync import request
from ftsafe._sync.awaiting import Awaited, current_task
from ftsafe._sync.lock import Claim
from ftsafe._sync.modes import Access, writing
from ftsafe._sync.object_locks import claims_that_hold

Steps = Callable[[tuple[Any, ...], ExitStack], Iterator[Claim]]
"""Yields the claims of a block, each once the last has been granted. The stack is left before they are released."""


def exclusive(model: Any, /, *others: Any, timeout: float = 600) -> Decorating[None]:
    """Keep other requests' calls out of a model and its replicas, until the block ends.

    It takes modules, pipelines, tokenizers, processors, configs, schedulers and shared objects. Calls in flight end
    first. Blocks nest, and the owner may call the model, as may work wrapped in `ftsafe.carry` inside the block.
    `async with` waits without blocking the loop. Raises TimeoutError if others keep the model for `timeout` seconds.
    """
    return _block("exclusive", _exclusive, (model, *others), timeout)


def shared(model: Any, /, *others: Any, timeout: float = 600) -> Decorating[None]:
    """Keep other requests' `exclusive` blocks out until the block ends, so that its calls see one version of a model.

    Other requests' calls go on. `async with` and `timeout` are as for `exclusive`.
    """
    return _block("shared", _shared, (model, *others), timeout)


@contextmanager
def alone_in_any(*targets: Any, what: str) -> Iterator[None]:
    """`alone_in` that also keeps calls out of plain modules, and leaves those as it found them."""
    with ExitStack() as held:
        held.callback(remove_interceptors, interceptors := _intercept(targets))
        for claim in drain(interceptors, what, is_explicit=False):
            held.enter_context(claim)
        with alone_in(*targets, what=what):
            yield


def _block(name: str, steps: Steps, targets: tuple[Any, ...], timeout: float) -> Decorating[None]:
    for each in targets:
        if claims_that_hold(each) is None and not facts.has_base(type(each), facts.configs | facts.pipeline_helpers):
            check_model(each, name)
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise ValueError(f"timeout is a number of seconds, not {timeout!r}")

    def claims(at_the_end: ExitStack) -> Iterator[Claim]:
        deadline = monotonic() + timeout
        for claim in steps(targets, at_the_end):
            claim.timeout, claim.deadline = timeout, deadline
            claim.what = f"ftsafe.{name}({type(targets[0]).__name__})"
            yield claim

    @contextmanager
    def block() -> Iterator[None]:
        with ExitStack() as held, ExitStack() as at_the_end:
            for claim in claims(at_the_end):
                held.enter_context(claim)
            yield

    @asynccontextmanager
    async def async_block() -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            with ExitStack() as at_the_end:
                for claim in claims(at_the_end):
                    await held.enter_async_context(Awaited(claim))
                    if isinstance(claim, Exclusive):
                        claim.order_streams()
                yield

    return Decorating(block, async_block)


class _Shared(ExplicitBlock):
    def __init__(self, targets: tuple[Any, ...]) -> None:
        super().__init__(models, Access(versions_of(Tree(*targets))), "")
        self.task_that_opened = current_task()
        self.on_close(lambda: setattr(self, "task_that_opened", None))  # the task's context keeps this block


def _shared(targets: tuple[Any, ...], at_the_end: ExitStack) -> Iterator[Claim]:
    yield _Shared(targets)


def _exclusive(originals: tuple[Any, ...], at_the_end: ExitStack) -> Iterator[Claim]:
    yield from _alone_in(originals)
    replica_sets = replica_sets_overlapping(*originals)  # nobody can make a replica while the original is held
    if replicas := [replica for replica_set in replica_sets for replica in replica_set.replicas()]:
        yield from _alone_in(replicas)
    for each in originals:  # after the models, as a pipeline's call takes them
        yield from claims_that_hold(each) or ()
    _mark_changed(replica_sets)  # from here on, get() waits for the end of the block
    at_the_end.callback(lambda: _mark_changed(replica_sets + replica_sets_overlapping(*originals)))


def _alone_in(targets: Sequence[Any]) -> Iterator[Claim]:
    yield from drain(_intercept(targets), "", is_explicit=True)
    claim = Exclusive(models, writing({*(tree := Tree(*targets)).everything(), *versions_of(tree)}), "")
    claim.target, claim.tree = targets[0], tree
    # A task or thread that was started inside `shared` has it in its context, but its swap is what that keeps out.
    claim.strangers = tuple(block for block in request.current() if _keeps_this_task_out(block))
    yield claim


def _keeps_this_task_out(block: request.Block) -> bool:
    if not isinstance(block, _Shared | SameVersion):
        return False
    is_other_task = isinstance(block, _Shared) and block.task_that_opened is not current_task()
    return block.thread != _thread.get_ident() or is_other_task


def _mark_changed(replica_sets: list[ReplicaSet]) -> None:
    for replica_set in replica_sets:
        replica_set.version = object()


def _intercept(targets: Sequence[Any]) -> list[Interceptor]:
    if covers_every_module():
        return []
    return [each for target in targets for module in top_modules(target) for each in add_interceptors(module)]


def check_model(model: Any, caller: str) -> None:
    history = histories.get(model)
    if caller != "takes_turns" and facts.has_base(type(model), facts.not_parts):
        raise TypeError(f"{caller}() cannot keep calls out of this {type(model).__name__}, since no shim protects it.")
    if not (isinstance(model, Module) or is_pipeline(model) or (history and history.is_shared)):
        raise TypeError(
            f"{caller}() takes a torch module or a pipeline, not {type(model).__name__}. "
            "Give any other object to ftsafe.share() first."
        )
