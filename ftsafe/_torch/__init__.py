"""Every private name of torch that ftsafe touches, the default dtype's emulation, and private random streams."""

import sys

from ftsafe._patching.import_hook import ImportHook


def _follow_backward(*_: object) -> None:
    """Every block needs this, whichever shim or context manager opens it."""
    _hook.detach()
    from ftsafe._torch import backward  # noqa: F401


_hook = ImportHook(["torch"], _follow_backward)  # the race detector comes here before the program has imported torch
_hook.attach()
if "torch" in sys.modules:
    _follow_backward()
