"""The record that describes a shim."""

from collections.abc import Callable
from types import ModuleType

from ftsafe._patching.patch import Patch

Apply = Callable[[ModuleType, Patch], None]


class Shim:
    def __init__(self, name: str, modules: tuple[str, ...], hazard: str, report: str = "") -> None:
        self.name = name
        """`library.hazard`."""
        self.modules = modules
        """The shim is applied to each of these as its import ends. A version may lack some of them."""
        self.hazard = hazard
        """One sentence on what goes wrong without the shim."""
        self.report = report
        """The address of the upstream report, if there is one."""
