"""Whose code a frame runs, and the stack that a report shows."""

import os
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Literal

from ftsafe._libraries import LIBRARIES, is_from_a_library
from ftsafe.diagnose.audit.ledger import explanation_of
from ftsafe.diagnose.detector.clocks import Place
from ftsafe.shims import SHIMS

Origin = Literal["user", "package", "library", "ftsafe", "other"]
"""A library is one that ftsafe makes safe, and a package is any other that is installed. Other code is Python's own."""
PROGRAM = ("user", "package")
"""Nothing is known of this code, so it is watched instruction by instruction."""

_INSTALLED = {"site-packages", "dist-packages"}
_PYTHONS_OWN = os.path.dirname(os.__file__) + os.sep
_MOST_PLACES = 12
_ROUTE = "<ftsafe route>"
_ONLY_PASS_ON = ("ftsafe.diagnose.", "ftsafe.stress.", "ftsafe._settings.", "ftsafe._torch.eager")
"""A setting that goes through these still reaches the requests that have not made it."""
_FOR_PACKAGES = tuple({f"ftsafe.shims.{shim.name}" for shim in SHIMS if not is_from_a_library(shim.name)})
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
    return "other" if package == "huggingface_hub" else "package"  # it only passes on the stores to a config


def is_library_class(kind: type) -> bool:
    return is_from_a_library(kind.__module__)


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def place_of(frame: FrameType) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def places(frame: FrameType, started_at: tuple[Place, ...] = ()) -> tuple[Place, ...]:
    """Return the program's innermost frame and then the user's, which may be those that started the work."""
    found: list[Place] = []
    at: FrameType | None = frame
    while at is not None:  # not `outward`: this runs for each layer of a model
        origin = _by_file.get(at.f_code.co_filename) or origin_of(at)
        if origin == "user" or (origin == "package" and not found):
            found.append(place_of(at))
            started_at = () if origin == "user" else started_at
        at = at.f_back
    return (*found, *started_at)[:_MOST_PLACES]


class Route:
    """The way from the program's nearest frame down to a change."""

    def __init__(self, frame: FrameType) -> None:
        self.through_libraries: list[FrameType] = []
        """Innermost first."""
        self.passes_ftsafe = is_past_a_package = False
        for each in outward(frame):
            if (origin := origin_of(each)) == "user":
                break
            is_past_a_package |= origin == "package"
            if is_past_a_package:  # it may have a shim of its own
                self.passes_ftsafe |= module_of(each).startswith(_FOR_PACKAGES)
            elif origin == "library":
                self.through_libraries.append(each)
            elif origin == "ftsafe":
                self.passes_ftsafe |= not (
                    module_of(each).startswith(_ONLY_PASS_ON) or each.f_code.co_filename == _ROUTE
                )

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
