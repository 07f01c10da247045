"""Keep dynamo out of ftsafe's own frames, without importing it."""

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
CAN_SKIP_FRAMES = hasattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy")  # from torch 2.7
TRACES_SHADOWED_ATTRIBUTES = torch.__version__ >= "2.12"
"""Earlier, dynamo recurses for ever in a property that keeps its value in `__dict__` under its own name."""


def never_compiled(function: Function) -> Function:
    """Mark a function that torch calls back, so that under `torch.compile` it and its callees run as they are."""
    return _skipped(function, callees="SKIP")


def stays_eager(function: Function) -> Function:
    """Have dynamo run a function as it is, and still compile what it calls, or inline it into a compiled caller."""
    return _skipped(function, callees="DEFAULT")


def _skipped(function: Function, callees: str) -> Function:
    frames = torch._C._dynamo.eval_frame
    if CAN_SKIP_FRAMES:
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, getattr(frames._FrameAction, callees))
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def unless_compiling(decorator: Callable[[Any], Callable[..., Any]]) -> Callable[[Any], Callable[..., Any]]:
    """Apply `decorator` to eager calls only: dynamo traces the stock function, and never meets a lock."""

    def decorate(stock: Callable[..., Any]) -> Callable[..., Any]:
        mended = decorator(stock)

        @never_compiled
        def call(*args: Any, **kwargs: Any) -> Any:
            return (stock if torch.compiler.is_dynamo_compiling() else mended)(*args, **kwargs)

        return call

    return decorate


def is_made_by_dynamo(code: CodeType) -> bool:
    """Say whether `code` runs a compiled graph, in place of the function that it is named after."""
    return any(name.startswith("__compiled_fn") for name in code.co_names)
