"""The record that describes a shim."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

    from ftsafe._patching.patch import Patch

    Apply = Callable[[ModuleType, Patch], None]


class Shim:
    def __init__(
        self,
        name: str,
        modules: tuple[str, ...],
        hazard: str,
        report: str = "",
        *,
        releases: dict[str, str] | None = None,
    ) -> None:
        self.name = name
        """`library.hazard`."""
        self.modules = modules
        """The shim is applied to each of these as its import ends."""
        self.releases = releases or {}
        """For a module that has the hazard only in some releases of its library, those: "5.1-" from 5.1 on, "-5.0"
        before 5.0. Elsewhere a missing target is expected. Anywhere else it may just have moved, and warns."""
        self.hazard = hazard
        """One sentence on what goes wrong without the shim."""
        self.report = report
        """The address of the upstream report, if there is one."""

    def why_absent(self, module_name: str) -> str:
        """Return why the installed release is known not to have the hazard in this module, or ""."""
        if module_name not in self.releases:
            return ""
        library = module_name.partition(".")[0]
        first, _, end = self.releases[module_name].partition("-")
        installed = _numbers(_version_of(library))
        if first and installed and installed < _numbers(first):
            return f"the hazard came with {library} {first}"
        return f"the hazard went with {library} {end}" if end and installed >= _numbers(end) else ""


def _version_of(library: str) -> str:
    if version := getattr(sys.modules.get(library), "__version__", None):
        return str(version)
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name=library)), "")


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
