"""FTSAFE_AUTO=1: called by ftsafe.pth (or ftsafe.start, PEP 829) while the interpreter starts.

An exception here would print a traceback from `site` and leave the program unprotected, so a bad
variable gets one line on stderr instead.
"""

import os
import sys

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")
_activated = False


def activate() -> None:
    global _activated
    if _activated:  # `site` reads a virtual environment's .pth files twice
        return
    _activated = True
    if spool := os.environ.get("FTSAFE_RACES_TO"):  # set by `ftsafe run --detect`
        from ftsafe.diagnose.detector.session import report_to

        report_to(spool)
    value = os.environ.get("FTSAFE_AUTO", "")
    if value.strip().lower() in _OFF:
        return
    if value.strip().lower() not in _ON:
        print(f"ftsafe: FTSAFE_AUTO={value!r} is neither 1 nor 0; ftsafe stays off", file=sys.stderr)
        return

    from ftsafe._control import _choose, _registry, install
    from ftsafe._process.interrupts import pass_on_interruption

    try:
        install()
    except ValueError as error:
        pass_on_interruption(error)
        print(f"ftsafe: {error} Every shim is on.", file=sys.stderr)
        _registry.install(*_choose("all", ()))
