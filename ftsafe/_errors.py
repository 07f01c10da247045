"""What ftsafe raises and warns with."""

import sys


class ShimError(RuntimeError):
    """A shim found its target in a shape that it does not know. Raised to the user only under `strict=True`."""


class DeadlockError(RuntimeError):
    """Requests wait for each other's locks, and none of them can be let in."""


class NotNeeded(Exception):
    """Raised by a shim that has shown its hazard not to exist in this build. Never reaches the user."""


class FtsafeWarning(RuntimeWarning):
    """ftsafe could not keep its promise for one call, or sees a hazard that it cannot mend."""


def warn(message: str) -> None:
    """Warn in the name of the nearest caller that is not ftsafe's own."""
    import warnings  # see ftsafe.auto

    frame, level = sys._getframe(), 1
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith(("ftsafe._", "ftsafe.shims", "contextlib"))
        or frame.f_code.co_filename == "<ftsafe route>"  # generated code, which has the globals of what it wraps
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
