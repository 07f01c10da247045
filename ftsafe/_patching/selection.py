"""Shim and library names as people type them."""

from __future__ import annotations

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence


def resolve(names: str | Iterable[str], known: Sequence[str], source: str) -> frozenset[str]:
    """Return the shims that `names` stands for. `source` says where the names came from, for the error."""
    chosen: set[str] = set()
    for entry in names if hasattr(names, "__iter__") and not isinstance(names, str) else [names]:
        if not isinstance(entry, str):
            raise TypeError(f"{source} takes shim or library names, not {entry!r}")
        for typed in entry.replace(",", " ").replace(";", " ").split():
            name = typed.strip("'\"").lower().replace("-", "_")
            matches = [shim for shim in known if name in (shim, shim.partition(".")[0], "all")]
            if not matches and name != "all":
                raise ValueError(f"{source}: no shim or library is named {typed!r}. {_advice(name, known)}")
            chosen.update(matches)
    return frozenset(chosen)


def _advice(name: str, known: Sequence[str]) -> str:
    from difflib import get_close_matches  # slow to import, and only a typo needs it

    spellings = {shim.partition(".")[2]: shim for shim in known}
    spellings.update({full: full for shim in known for full in (shim, shim.partition(".")[0])})
    nearest = get_close_matches(name, spellings, n=1, cutoff=0.5)
    return f"Did you mean {spellings[nearest[0]]!r}?" if nearest else "`ftsafe shims` lists them."
