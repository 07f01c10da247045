"""Whose code a frame runs, and the stack that a report shows."""

import os
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Literal

from ftsafe._libraries import LIBRARIES
from ftsafe.diagnose.audit.ledger import explanation_of
from ftsafe.diagnose.detector.clocks import Place

Origin = Literal["user", "library", "ftsafe", "other"]
"""A library is one that ftsafe makes safe. Other code is Python's own, and any other installed package's."""


_INSTALLED = {"site-packages", "dist-packages"}
_PYTHONS_OWN = os.path.dirname(os.__file__) + os.sep
_MOST_PLACES = 12
_ROUTE = "<ftsafe route>"
_ONLY_PASS_ON = ("ftsafe.diagnose.", "ftsafe.stress.", "ftsafe._settings.", "ftsafe._torch.eager")
"""A setting that goes through these still reaches the requests that have not made it."""
_by_file: dict[str, Origin] = {_ROUTE: "ftsafe"}


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if isinstance(name, str) else ""


def origin_of(frame: FrameType) -> Origin:
    file = frame.f_code.co_filename
    if (found := _by_file.get(file)) is None:
        found = _judge(file, module_of(frame))
        if not file.startswith("<") or file.startswith("<frozen"):  # `exec` gives anybody's code the name <string>
            _by_file[file] = found
    return found


def _judge(file: str, module: str) -> Origin:
    package = module.partition(".")[0]
    if file.startswith("<"):
        return "user" if module == "__main__" and not file.startswith("<frozen") else "other"
    if package == "ftsafe":
        return "user" if module.startswith("ftsafe.stress.scenarios.") else "ftsafe"
    if package in LIBRARIES:
        return "library"
    if _INSTALLED.isdisjoint(file.split(os.sep)):
        return "other" if file.startswith(_PYTHONS_OWN) else "user"
    return "other"


def is_library_class(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in LIBRARIES


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def places(frame: FrameType) -> tuple[Place, ...]:
    """Return the user's frames, innermost first."""
    found = []
    at: FrameType | None = frame
    while at is not None:  # not `outward`: this runs for each layer of a model
        code = at.f_code
        if (_by_file.get(code.co_filename) or origin_of(at)) == "user":
            found.append(Place(code.co_filename, at.f_lineno or 0, code.co_name))
        at = at.f_back
    return tuple(found[:_MOST_PLACES])


def places_elsewhere(frame: FrameType) -> tuple[Place, ...]:
    """For a stack without a frame of the user's, as in an installed application: those of other packages."""
    frames = [each for each in outward(frame) if module_of(each).partition(".")[0] not in sys.stdlib_module_names]
    frames = [each for each in frames if origin_of(each) == "other"] or frames[-3:]
    return tuple(Place(at.f_code.co_filename, at.f_lineno or 0, at.f_code.co_name) for at in frames[:_MOST_PLACES])


class Route:
    """The way from the user's nearest frame down to a change."""

    def __init__(self, frame: FrameType) -> None:
        self.through_libraries: list[FrameType] = []
        """Innermost first."""
        self.passes_ftsafe = False
        self.passes_other_packages = False
        for each in outward(frame):
            if (origin := origin_of(each)) == "user":
                break
            if origin == "library":
                self.through_libraries.append(each)
            elif origin == "ftsafe":
                self.passes_ftsafe |= not (
                    module_of(each).startswith(_ONLY_PASS_ON) or each.f_code.co_filename == _ROUTE
                )
            else:
                self.passes_other_packages |= module_of(each).partition(".")[0] not in sys.stdlib_module_names

    def function(self) -> str:
        """Return the name of the library's function that the user called, past its decorators."""
        names = (each.f_code.co_qualname for each in reversed(self.through_libraries))
        name = next((name for name in names if "<" not in name), "")
        kind, _, method = name.rpartition(".")
        if method in ("__init__", "__post_init__", "__enter__", "__exit__"):
            return kind
        return "" if method.startswith("_") else method

    def shim(self) -> str | None:
        """Return the shim that would have made this change safe."""
        return next(filter(None, map(shim_for, self.through_libraries)), None)


def shim_for(frame: FrameType) -> str | None:
    return _shim_for(module_of(frame), frame.f_code.co_filename.endswith("__init__.py"), frame.f_code.co_qualname)


@lru_cache(maxsize=4096)
def _shim_for(module: str, is_package: bool, function: str) -> str | None:
    file = module.replace(".", "/") + ("/__init__.py" if is_package else ".py")
    return explanation_of(file, function.replace("<locals>.", "").replace("__exit__", "__enter__"), ()).shim


def is_importing(frame: FrameType) -> bool:
    """Whoever imports a module later waits for this, under a lock that cannot be watched."""
    return any(each.f_code.co_name == "_find_and_load" for each in outward(frame))
