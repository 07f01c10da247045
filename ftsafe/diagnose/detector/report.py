"""A race in words and in JSON, and accepting one. A race is a dict of plain values, so it can cross processes."""

import json
import linecache
import os
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ftsafe._process.interrupts import pass_on_interruption
from ftsafe.diagnose.accepting import is_accepted_in_source
from ftsafe.diagnose.detector.clocks import MOST_COUNTED, Place

if TYPE_CHECKING:
    from ftsafe.diagnose.detector.history import Access, Conflict

FORMAT = 1
Race = dict[str, Any]

_CHANGES = {"seed": "seeds", "global": "replaces", "weights": "changes"}
_USES = {"seed": "draws from it", "environment": "reads it", "global": "uses it"}


def check_python() -> None:
    if sys.version_info < (3, 12):
        raise RuntimeError("the race detector needs Python 3.12 or later, for sys.monitoring")


def race_of(conflict: "Conflict") -> Race:
    change = conflict.change
    through = f" through {change.through}()" if change.through else ""
    verb = _CHANGES.get(change.kind, "sets")
    use = f"{verb} it too" if conflict.is_other_a_write else _USES.get(change.kind, "makes a call that uses it")
    return {
        "kind": change.kind,
        "state": change.state,
        "message": f"One request {verb} {change.state}{through}, another {use}, and nothing orders the two.",
        "remedy": change.remedy,
        "accesses": [_access(conflict.write, True), _access(conflict.other, conflict.is_other_a_write)],
        "stored_at": _with_source(change.stored_at),
    }


def _access(access: "Access", is_write: bool) -> dict[str, Any]:
    return {"access": "write" if is_write else "read", "thread": access.thread, "stack": _with_source(access.stack)}


def _with_source(stack: Iterable[Place]) -> list[dict[str, Any]]:
    return [{**place._asdict(), "source": linecache.getline(place.file, place.line).strip()} for place in stack]


class Findings:
    """Each race once, known by the line that makes the change. `patterns` name places whose races are accepted."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.races: list[Race] = []
        self.accepted: list[Race] = []
        self.problems: list[str] = []
        """Faults of the detector's own, after which it may have missed a race."""
        self.coverage: dict[str, Any] = {"requests": 0, "watched": [], "unwatched": ["C and compiled code"]}
        """The most requests in one process, the packages whose models they called, and what could not be seen."""
        self._patterns = {pattern: _parse(pattern) for pattern in patterns}
        self._unused = set(self._patterns)
        self._known: set[object] = set()

    def add(self, race: Race) -> bool:
        """Return whether the race is new, and not accepted."""
        writes = [access["stack"] for access in race["accesses"] if access["access"] == "write"]
        lines = [(stack[0]["file"], stack[0]["line"]) if stack else race["state"] for stack in writes]
        if not self._known.isdisjoint(lines):
            return False
        self._known.add(lines[0])
        places = [place for stack in (*writes, race["stored_at"]) for place in stack]
        used = {text for text, pattern in self._patterns.items() if any(_matches(*pattern, at) for at in places)}
        self._unused -= used
        is_accepted = bool(used) or any(is_accepted_in_source(place["source"]) for place in places)
        (self.accepted if is_accepted else self.races).append(race)
        return not is_accepted

    def note(self, what: str, value: Any) -> None:
        known = self.coverage[what]
        self.coverage[what] = max(known, value) if what == "requests" else sorted({*known, value})

    def save(self, path: str) -> None:
        data = {"format": FORMAT, "races": self.races, "accepted": self.accepted, "problems": self.problems}
        with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
            print(json.dumps(data | self.coverage, indent=2), file=file)

    def summary(self) -> str:
        count, (requests, watched, unwatched) = len(self.races), self.coverage.values()
        text = f"ftsafe: {count or 'no'} race{'s' * (count != 1)} found"
        text += f", and {len(self.accepted)} accepted" if self.accepted else ""
        if requests < 2 and not (count or self.accepted):
            text = "ftsafe: nothing was checked, since a race takes two requests"
        seen = f"{requests}{' or more' * (requests == MOST_COUNTED)} request{'s' * (requests != 1)}"
        covered = f"process-wide state and calls into {', '.join(watched) or 'no model'}"
        notes = [f"ftsafe: saw {seen}; watched {covered}; could not watch {', '.join(unwatched)}"]
        notes += [f"ftsafe: no race was found at the accepted place {pattern}" for pattern in sorted(self._unused)]
        notes += [f"ftsafe: the detector may have missed a race, as it failed: {each}" for each in self.problems]
        return "\n".join(map(_printable, [*notes, text]))


def check_writable(path: str) -> None:
    """Better to hear of it now than after the run. An earlier report stays as it is."""
    try:
        open(os.path.expanduser(path), "a").close()
    except OSError as error:
        pass_on_interruption(error)
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def _parse(pattern: str) -> tuple[list[str], str]:
    file, _, where = (part.strip() for part in pattern.rpartition(":"))
    if not file or not re.fullmatch(r"\d+|<?\w+>?", where):
        raise ValueError(f"a place to accept is FILE:LINE or FILE:FUNCTION, such as app.py:handle, not {pattern!r}")
    return os.path.normpath(os.path.expanduser(file)).split(os.sep), where


def _matches(file: list[str], where: str, place: dict[str, Any]) -> bool:
    parts = os.path.abspath(place["file"]).split(os.sep)
    is_file = parts[-len(file) :] == file or os.path.abspath(os.sep.join(file)) == os.sep.join(parts)
    return is_file and where in (str(place["line"]), place["function"])


def describe(race: Race) -> str:
    lines = [f"RACE: {race['message']}"]
    for access, deeper in zip(race["accesses"], (race["stored_at"], []), strict=True):
        lines.append(f"  {access['access'].capitalize()}, on {access['thread']}:")
        for place in reversed([*deeper, *access["stack"]]):
            lines.append(f'    File "{place["file"]}", line {place["line"]}, in {place["function"]}')
            lines += [f"      {place['source']}"] * bool(place["source"])
    return "\n".join(map(_printable, [*lines, f"  Remedy: {race['remedy']}"]))


def _printable(line: str) -> str:
    """A thread's name or a line of source must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)
