"""What is known about the findings in the libraries: the shim that covers each, or why none does.

known/LIBRARY.toml holds entries with a `reason`, perhaps a `shim`, and the places `at` which it applies. A place
is `file::function` within the library, or a pattern such as `commands/*::*`. A pattern may go on to name what is
written, as in `models/*::*.forward::self.config.problem_type`. An exact place wins; then the first pattern does.
"""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple

KNOWN = Path(__file__).with_name("known")


class Explanation(NamedTuple):
    shim: str | None = None
    reason: str | None = None


def explanation_of(file: str, function: str, targets: tuple[str, ...]) -> Explanation:
    """`file` starts with the library's name, as in `accelerate/state.py`."""
    library, _, inside = file.partition("/")
    exact, patterns = places_in(library)
    place = f"{inside}::{function}"
    spellings = place, f"{place}::{', '.join(targets)}"
    matching = (found for pattern, found in patterns if any(map(pattern.fullmatch, spellings)))
    return exact.get(place) or next(matching, Explanation())


def has_records(file: str) -> bool:
    return any(places_in(file.partition("/")[0]))


@cache
def places_in(library: str) -> tuple[dict[str, Explanation], list[tuple[re.Pattern[str], Explanation]]]:
    path = KNOWN / f"{library}.toml"
    entries = tomllib.loads(path.read_text(encoding="utf-8"))["known"] if path.is_file() else []
    places = {place: Explanation(entry.get("shim"), entry["reason"]) for entry in entries for place in entry["at"]}
    patterns = {re.escape(place).replace(r"\*", "[^:]*"): found for place, found in places.items() if "*" in place}
    return places, [(re.compile(pattern), found) for pattern, found in patterns.items()]
