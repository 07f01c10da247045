"""ftsafe's blocks also decorate functions of every kind, as `torch.no_grad` does."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    aclosing,
    asynccontextmanager,
    contextmanager,
)
from functools import partial, wraps
from typing import Any, Generic, ParamSpec, TypeVar, cast

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])


class Decorating(Generic[Value]):
    """A block for `with`, `async with` or `@`. Each call of a decorated function gets a block of its own."""

    def __init__(
        self,
        make: Callable[[], AbstractContextManager[Value]],
        make_async: Callable[[], AbstractAsyncContextManager[Value]] | None = None,
    ) -> None:
        self._make, self._make_async = make, make_async or partial(_without_waiting, make)
        self._entered: Any = None

    def __enter__(self) -> Value:
        return cast(Value, self._begin(self._make()).__enter__())

    def __exit__(self, *exc_info: Any) -> bool | None:
        return cast(bool | None, self._entered.__exit__(*exc_info))

    async def __aenter__(self) -> Value:
        return cast(Value, await self._begin(self._make_async()).__aenter__())

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return cast(bool | None, await self._entered.__aexit__(*exc_info))

    def _begin(self, block: object) -> Any:
        if self._entered is not None:
            raise RuntimeError("this block has been entered before: call the function that made it again")
        self._entered = block
        return block

    def __call__(self, function: Function) -> Function:
        make, make_async = self._make, self._make_async

        def plain(*args: Any, **kwargs: Any) -> Any:
            with make():
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            # Not `yield from`, which would run the inner generator's `finally` without resuming this one.
            with make():
                steps = function(*args, **kwargs)
                step, sent = steps.send, None
                while True:
                    try:
                        item = step(sent)
                    except StopIteration as end:
                        return end.value
                    finally:
                        sent = None  # a thrown error's traceback holds this frame
                    try:
                        step, sent = steps.send, (yield item)
                    except BaseException as error:
                        step, sent = steps.throw, error

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            async with make_async():
                return await function(*args, **kwargs)

        async def async_generator(*args: Any, **kwargs: Any) -> Any:
            async with make_async(), aclosing(function(*args, **kwargs)) as steps:
                step, sent = steps.asend, None
                while True:
                    try:
                        item = await step(sent)
                    except StopAsyncIteration:
                        return
                    finally:
                        sent = None
                    try:
                        step, sent = steps.asend, (yield item)
                    except BaseException as error:
                        step, sent = steps.athrow, error

        if not callable(function):
            raise TypeError(f"a block decorates a function, not {function!r}")
        kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
            (inspect.isgeneratorfunction, generator),
            (inspect.iscoroutinefunction, coroutine),
            (inspect.isasyncgenfunction, async_generator),
        ]
        return cast(Function, wraps(function)(next((each for is_kind, each in kinds if is_kind(function)), plain)))


@asynccontextmanager
async def _without_waiting(make: Callable[[], AbstractContextManager[Value]]) -> AsyncIterator[Value]:
    with make() as value:  # not a method, which would make every block a cycle for the garbage collector
        yield value


def decorating(body: Callable[Parameters, Iterator[Value]]) -> Callable[Parameters, Decorating[Value]]:
    """`contextlib.contextmanager`, for a public block."""
    make = contextmanager(body)

    @wraps(body)
    def block(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Decorating[Value]:
        make(*args, **kwargs)  # a wrong argument raises here
        return Decorating(lambda: make(*args, **kwargs))

    return block
