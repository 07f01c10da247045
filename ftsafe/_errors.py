"""What ftsafe raises, warns with and logs."""

import sys

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from logging import Logger

_LEVELS = {"wait": 10, "turns": 20, "warning": 30, "stall": 30, "timeout": 30, "deadlock": 40}
_loggers: "dict[object, Logger]" = {}


class ShimError(RuntimeError):
    """A shim found its target in a shape that it does not know. Raised to the user only under `strict=True`."""


class DeadlockError(RuntimeError):
    """Requests wait for each other's locks, and none of them can be let in."""


class NotNeeded(Exception):
    """Raised by a shim that has shown its hazard not to exist in this build. Never reaches the user."""


class FtsafeWarning(RuntimeWarning):
    """ftsafe could not keep its promise for one call, or sees a hazard that it cannot mend."""


def log(event: str, message: str) -> None:
    """Send an event to the logger `ftsafe`, if the program listens. Never call it under a leaf lock."""
    logging = sys.modules.get("logging")
    if logging is not None and hasattr(logging, "captureWarnings"):  # the last that its import defines
        # `getLogger` takes a lock, which Ctrl-C can leave held.
        logger = _loggers.get(logging) or _loggers.setdefault(logging, logging.getLogger("ftsafe"))
        if logger.hasHandlers():  # or logging's last resort would print each warning a second time
            logger.log(_LEVELS[event], "%s", _on_one_line(message), extra={"ftsafe_event": event})


def _on_one_line(message: str) -> str:
    """Messages quote names that users chose, and a line break in one would pass for a record of its own."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in message)


def warn(message: str, event: str = "warning") -> None:
    """Warn in the name of the nearest caller that is not ftsafe's own."""
    import warnings  # see ftsafe.auto

    log(event, message)
    frame, level = sys._getframe(), 1
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith(("ftsafe._", "ftsafe.shims", "contextlib"))
        or frame.f_code.co_filename == "<ftsafe route>"  # generated code, which has the globals of what it wraps
        or "importlib._bootstrap" in frame.f_code.co_filename
    ):
        frame = frame.f_back
        level += "importlib._bootstrap" not in frame.f_code.co_filename  # `warnings` does not count those
    warnings.warn(message, FtsafeWarning, stacklevel=level)


def warn_and_go_on(message: str) -> None:
    """`warn`, but only show the warning where a filter would make it an error: it must not break an import."""
    try:
        warn(message)
    except FtsafeWarning as warning:
        sys.modules["warnings"].showwarning(warning, FtsafeWarning, __file__, 0)
