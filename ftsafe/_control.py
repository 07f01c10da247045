"""Turning shims on and off: the public face of the one registry."""

from __future__ import annotations

import os

from ftsafe._patching.registry import Registry
from ftsafe._patching.selection import resolve
from ftsafe.shims import SHIMS, load_apply

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from contextlib import _GeneratorContextManager

    from ftsafe._patching.status import ShimStatus

    Names = str | Iterable[str] | None

_registry = Registry(SHIMS, load_apply)


def install(only: Names = None, skip: Names = None, strict: bool = False) -> None:
    """Turn shims on: at once for libraries already imported, and during the import for the rest.

    `only` and `skip` take shim or library names, and default to FTSAFE_ONLY and FTSAFE_SKIP. A second call adds to the
    first, and turns off what it skips. With `strict`, a shim that cannot apply raises ShimError, here or from the later
    import, instead of warning.
    """
    if "FTSAFE_ON_STALL" in os.environ or "FTSAFE_STALL_TIMEOUT" in os.environ:
        from ftsafe._sync import stalls

        stalls.settings()  # a mistake is better named now than at the first stall
    if signal := os.environ.get("FTSAFE_DUMP_SIGNAL", "").strip():
        from ftsafe.diagnose.live.dump import dump_on

        dump_on(signal)
    _registry.install(*_choose(only, skip), strict=strict)


def uninstall() -> None:
    """Undo `install()`. Open blocks end as they began, and others' patches on top of a shim stay."""
    _registry.uninstall()


def patched(only: Names = None, skip: Names = None) -> _GeneratorContextManager[None]:
    """Turn shims on, for the whole process, until the block ends. Blocks may nest and overlap across threads."""
    from contextlib import contextmanager

    @contextmanager
    def block() -> Iterator[None]:
        with _registry.holding(_choose(only, skip)[0]):
            yield

    return block()


def status() -> dict[str, ShimStatus]:
    """Return a record for each shim, by name, with its `state`, `reason`, `hazard` and upstream `report`."""
    return _registry.status()


def _choose(only: Names, skip: Names) -> tuple[frozenset[str], frozenset[str]]:
    known = [shim.name for shim in SHIMS]
    if only is None:
        wanted = resolve(os.environ.get("FTSAFE_ONLY", ""), known, "FTSAFE_ONLY") or frozenset(known)
    else:
        wanted = resolve(only, known, "only")
    if skip is None:
        skipped = resolve(os.environ.get("FTSAFE_SKIP", ""), known, "FTSAFE_SKIP")
    else:
        skipped = resolve(skip, known, "skip")
    return wanted - skipped, skipped
