"""The table that ends a run."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence

from ftsafe.stress.explorer.findings import describe
from ftsafe.stress.runner.results import Outcome, Result, Run

_GLIMPSE = 8


def render(run: Run, *, verbose: bool = False, width: int | None = None) -> str:
    """Details follow the table for what failed, crashed or hung, and with `verbose` for every fault."""
    devices = any(result.device for result in run.results)
    rows = [["scenario", "stock", "ftsafe", *["device"] * devices, "verdict", ""]]
    for result in run.results:
        sides = [result.stock.summary, result.ftsafe.summary, *[device_label(result)] * devices]
        rows.append([result.scenario.name, *sides, result.verdict, result.telling_side.complaint])
    lines = [heading(run), "", *columns(rows, width)]
    for result in run.results:
        for side, outcome in result.sides.items():
            is_grave = outcome.state in ("crashed", "hung", "error") or (result.failed and side == "ftsafe")
            if (verbose or is_grave) and outcome.state not in ("passed", "skipped"):
                details = explain(result, outcome)
                if not (verbose or result.failed):  # a crash that ftsafe prevents
                    details = "\n".join(details.splitlines()[:_GLIMPSE])
                lines += ["", f"{result.scenario.name}, {side}:", textwrap.indent(details, "  ")]
    return printable("\n".join([*lines, "", *filter(None, [fixes(run)]), totals(run)]))


def heading(run: Run) -> str:
    facts = [f"{name} {version}" for name, version in run.versions.items()]
    facts += [f"{name}={value}" for name, value in run.selection.items()]
    return f"{', '.join(facts)}; GIL {run.gil}"


def totals(run: Run) -> str:
    counts = ", ".join(f"{count} {verdict}" for verdict, count in run.counts.items() if count)
    return f"{counts or 'no scenarios'} in {run.seconds:.0f} s"


def fixes(run: Run) -> str:
    automatic, opt_in, simulated = run.fixes.values()
    if not run.counts["fixed"]:
        return ""
    return (
        f"Fixed: {automatic} by import ftsafe.auto, {opt_in} with a context manager or pool, "
        f"{simulated} on the simulated device only"
    )


def device_label(result: Result) -> str:
    return "simulated" if result.device.startswith("sim") else result.device


def explain(result: Result, outcome: Outcome, *, interleavings: bool = True) -> str:
    lines = [outcome.reason] if outcome.reason else []
    commonest = sorted(outcome.faults.items(), key=lambda fault: -fault[1])
    lines += [f"{count} x {fault}" for fault, count in commonest[:10]]
    if len(commonest) > 10:
        lines.append(f"and {len(commonest) - 10} other faults")
    for failure in outcome.failures if interleavings else ():
        lines += ["", describe(failure), f"Replay with: {replay_command(result, failure['token'])}"]
    return "\n".join([*lines, outcome.details]).strip()


def replay_command(result: Result, token: str) -> str:
    return shlex.join(["ftsafe", "stress", result.scenario.name, "--replay", token])


def columns(rows: Sequence[Sequence[str]], width: int | None = None) -> Iterator[str]:
    """Align all cells but the last, which is cut to fit `width` where that leaves something to read."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, last in rows:
        start = "".join(cell.ljust(size + 2) for cell, size in zip(cells, widths, strict=False))
        room = max(width - len(start), 40) if width else len(last)
        yield (start + (last if len(last) <= room else last[: room - 3] + "...")).rstrip()


def printable(text: str) -> str:
    """Spell out control characters and lone surrogates: a terminal would obey the one, and XML allows neither."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)
