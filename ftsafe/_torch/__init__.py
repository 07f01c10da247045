"""Every private name of torch that ftsafe touches, the default dtype's emulation, and private random streams."""

from ftsafe._torch import backward as backward  # every block needs it, whichever shim or context manager opens it
