"""Something for the audit to find."""

from contextlib import contextmanager

VERBOSE = False


@contextmanager
def verbose():
    global VERBOSE
    old, VERBOSE = VERBOSE, True
    try:
        yield
    finally:
        VERBOSE = old
