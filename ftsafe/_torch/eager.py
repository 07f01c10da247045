"""Keep dynamo out of ftsafe's own frames, without importing it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Mark a function that torch calls back, so that under `torch.compile` it and its callees run as they are."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # from torch 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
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
