"""The record that describes a shim, and the one that reports its state."""

from collections.abc import Callable
from types import ModuleType
from typing import Literal, NamedTuple

from ftsafe.core.patch import Patch

Apply = Callable[[ModuleType, Patch], None]
State = Literal["active", "waiting", "not needed", "failed", "off"]


class Shim(NamedTuple):
    name: str
    """`library.hazard`."""
    modules: tuple[str, ...]
    """The shim is applied to each of these as its import ends. A version may lack some of them."""
    hazard: str
    """One sentence on what goes wrong without the shim."""
    report: str = ""
    """The address of the upstream report, if there is one."""


class ShimStatus(NamedTuple):
    name: str
    state: State
    reason: str
    """Why the shim is not active, or what an active one could not do. Empty when all is well."""
    hazard: str
    report: str
