"""Before 0.23, changing a Tokenizer while another thread uses it raises "Already borrowed" in one of the two.

transformers changes its truncation in ordinary calls, so even `decode` beside an encode fails. The error comes before
the method has done anything, so the call is simply made again.
"""

import time
from functools import wraps
from types import GetSetDescriptorType, MethodDescriptorType, ModuleType
from typing import Any

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Function, Patch

_PATIENCE = 60
"""Bounded, since a callback that changes its own tokenizer would wait for itself."""


def apply(module: ModuleType, patch: Patch) -> None:
    if tuple(map(int, module.__version__.split(".")[:2])) >= (0, 23):
        raise NotNeeded("from 0.23 a Tokenizer has a lock of its own")
    for name, member in vars(module.Tokenizer).copy().items():
        if isinstance(member, MethodDescriptorType):
            patch.set(module.Tokenizer, name, wraps(member)(_patient(member)))
        elif isinstance(member, GetSetDescriptorType) and name != "__dict__":
            patch.set(module.Tokenizer, name, property(_patient(member.__get__), _patient(member.__set__)))


def _patient(method: Function) -> Function:
    def patient(*args: Any, **kwargs: Any) -> Any:
        pause = deadline = 0.0
        while True:
            try:
                return method(*args, **kwargs)
            except RuntimeError as error:
                deadline = deadline or time.monotonic() + _PATIENCE
                if str(error) not in ("Already borrowed", "Already mutably borrowed") or time.monotonic() > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause + 1e-5, 1e-3)

    return patient
