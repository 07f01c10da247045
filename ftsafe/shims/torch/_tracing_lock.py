"""The one lock that every tracer, exporter, graph deserialiser and compile takes.

Export calls dynamo and dynamo calls `make_fx`, so two locks would be taken in both orders; and each compile briefly
reverts the running fx trace's patches, whichever thread that trace is on.

A trace also runs the model on fake values, and an export swaps its weights, so it holds the model alone. It takes the
model first, as a compiled call does.
"""

import threading
from _thread import RLock
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType, ModuleType
from typing import Any

from torch.nn import Module

from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.propagation import InheritedBlock
from ftsafe._patching.patch import Function, Patch
from ftsafe._process.fork import ForkAware, renewed
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._sync import request
from ftsafe._sync.lock import EXCLUSIVE, Claim, Lock
from ftsafe.shims._sharing import alone_in, alone_in_any

tracing = Lock("the tracer")
_IS_TRACING = "is tracing"


class _Traces:
    def __init__(self) -> None:
        self.running: list[object] = []
        self.begun = 0


_traces = _Traces()


@contextmanager
def traced(what: str, arguments: Any = (), *, swaps_weights: bool = False) -> Iterator[None]:
    """Hold the lock, and any module that is among the `arguments` of a tracer's entry point."""
    with ExitStack() as held:
        modules = [module for each in arguments if (module := _module_behind(each)) is not None]
        if modules and not any(claim in tracing.holders for claim in request.current()):
            hold: Callable[..., AbstractContextManager[Any]]
            # Intercepting a plain module takes a search of the heap, which only a second thread is worth.
            hold = alone_in_any if swaps_weights and threading.active_count() > 1 else alone_in
            held.enter_context(hold(*modules, what=what))
        held.enter_context(InheritedBlock(tracing, EXCLUSIVE, what))
        scope = held.enter_context(Overrides({_IS_TRACING: True}))
        _traces.running.append(scope)
        scope.on_close(lambda: _traces.running.remove(scope))
        _traces.begun += 1
        yield


def is_tracing() -> bool:
    return bool(request.lookup(_IS_TRACING))


def _module_behind(value: Any) -> Module | None:
    owner = value.__self__ if type(value) is MethodType else value
    return owner if issubclass(type(owner), Module) else None


def tracing_alone(stock: Function, *, swaps_weights: bool = False) -> Function:
    """Decorate an entry point."""

    def trace(*args: Any, **kwargs: Any) -> Any:
        with traced(f"{stock.__qualname__}()", (*args, *kwargs.values()), swaps_weights=swaps_weights):
            return stock(*args, **kwargs)

    return trace


def only_for_the_tracer(stock: Function) -> Function:
    """Decorate a question like `is_exporting()`, so that another thread's trace does not make it true."""

    def ask(*args: Any, **kwargs: Any) -> bool:
        begun, was_quiet = _traces.begun, not _traces.running
        answer = stock(*args, **kwargs)
        return bool(answer and (is_tracing() or (was_quiet and begun == _traces.begun)))

    return ask


class _CompileLock(ForkAware):
    """Stands where dynamo keeps its `compile_lock`, and takes ours before that one."""

    def __init__(self, stock: RLock) -> None:
        self._stock = stock
        self._claims: list[Claim | None] = []
        super().__init__()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        claim = None
        if not self._stock._is_owned():  # type: ignore[attr-defined]
            claim = tracing.hold(EXCLUSIVE, "torch.compile()", 0 if not blocking else None if timeout < 0 else timeout)
            claim.never_stalls = claim.is_inherited = True
            try:
                claim.__enter__()
            except TimeoutError as error:
                pass_on_interruption(error)
                return False
        is_taken = False
        try:
            if is_taken := self._stock.acquire(blocking, timeout):
                self._claims.append(claim)
            return is_taken
        finally:
            if claim and not is_taken:
                claim.release()

    def release(self) -> None:
        claim = self._claims.pop()
        self._stock.release()
        if claim:
            claim.release()

    __enter__ = acquire

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def after_fork(self) -> None:
        if (fresh := renewed(self._stock)) is not self._stock:
            self._stock, self._claims = fresh, []


def include_compiles(dynamo: ModuleType, patch: Patch) -> None:
    patch.set(dynamo, "compile_lock", _CompileLock(dynamo.compile_lock))
