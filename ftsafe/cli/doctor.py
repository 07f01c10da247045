"""`ftsafe doctor`: check this interpreter and its libraries."""

import argparse
import json
import sys
import textwrap
from collections.abc import Iterable, Iterator

import ftsafe
from ftsafe.cli import UsageError
from ftsafe.diagnose.doctor.checkup import Checkup, check_up

FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(arguments: argparse.Namespace) -> int:
    try:
        with ftsafe.patched():  # a mistyped FTSAFE_ONLY or FTSAFE_SKIP
            pass
    except ValueError as error:
        raise UsageError(error) from None
    if sys.stderr.isatty():
        print("Importing the libraries in a subprocess", file=sys.stderr)
    found = check_up()
    if arguments.json:
        notes = {name: [n._asdict() for n in getattr(found, name)] for name in ("problems", "known_crashes", "limits")}
        print(json.dumps({"format": FORMAT, **vars(found), **notes}, indent=2))
    else:
        print("\n".join(_describe(found)).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    return 0


def _describe(found: Checkup) -> Iterator[str]:
    build = "free-threaded" if found.free_threaded else "not free-threaded"
    yield f"Python     {found.python}, {build} ({found.executable})"
    yield f"GIL        {_gil(found)}"
    importers: dict[str, list[str]] = {}
    for enabler in found.gil_enablers:
        importers.setdefault(enabler["extension"], []).append(enabler["imported_by"])
    for extension, names in importers.items():
        verb = "would turn" if found.gil_setting or not found.gil_enabled else "turns"
        yield f"           {extension} {verb} it on, when you import {' or '.join(names)}"
    yield f"Versions   {', '.join(f'{name} {version}' for name, version in found.versions.items())}"

    if found.shims:
        yield "\nShims, once turned on"
        width = max(len(shim["name"]) for shim in found.shims)
        for shim in sorted(found.shims, key=lambda shim: shim["name"]):
            yield f"  {shim['name']:{width}}  {shim['state']:10}  {shim['reason']}".rstrip()
    yield from _section("Problems", [note.what for note in found.problems])
    yield from _section("Known crashes", [note.what for note in found.known_crashes])
    yield from _section("What no shim can mend", [" ".join(note) for note in found.limits])
    yield from _section("What to do next", found.next_steps)


def _gil(found: Checkup) -> str:
    if not found.free_threaded:
        return "on, as always in this build"
    if found.gil_enabled is None:
        return "unknown, as the libraries could not be imported"
    because = f", because PYTHON_GIL={found.gil_setting}" if found.gil_setting else ""
    return f"{'on' if found.gil_enabled else 'off'} after importing the libraries under ftsafe{because}"


def _section(title: str, items: list[str]) -> Iterable[str]:
    bullets = [textwrap.fill(item, 110, initial_indent="  - ", subsequent_indent="    ") for item in items]
    return [f"\n{title}", *bullets] if items else []
