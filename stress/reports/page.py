"""A run as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from ftsafe.stress.explorer.findings import Line, call_chain
from ftsafe.stress.reports.text import device_label, explain, fixes, heading, printable, replay_command, totals
from ftsafe.stress.runner.results import Outcome, Result, Run

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>ftsafe stress</title>"""


def render(run: Run) -> str:
    results = sorted(run.results, key=lambda result: not result.failed)
    devices = any(result.device for result in results)
    titles = ["Scenario", "Stock", "With ftsafe", *["Device"] * devices, "Verdict"]
    parts = [
        _HEAD,
        f"<style>\n{Path(__file__).with_suffix('.css').read_text(encoding='utf-8')}</style>",
        f"<h1>ftsafe stress</h1><p class=totals>{_text(totals(run))}</p>",
        *(f"<p class=quiet>{_text(line)}</p>" for line in (fixes(run), heading(run)) if line),
        f"<div class=wide><table class=results><thead><tr>{''.join(f'<th>{title}' for title in titles)}<tbody>",
        *(_row(number, result, devices) for number, result in enumerate(results)),
        "</table></div>",
        *(part for number, result in enumerate(results) for part in _section(number, result)),
    ]
    return "\n".join(parts) + "\n</html>\n"


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _troubled_sides(result: Result) -> dict[str, Outcome]:
    return {side: outcome for side, outcome in result.sides.items() if outcome.state not in ("passed", "skipped")}


def _row(number: int, result: Result, devices: bool) -> str:
    name = _text(result.scenario.name)
    link = f'<a href="#scenario-{number}">{name}</a>' if _troubled_sides(result) else name
    tone = "bad" if result.failed else "good" if result.verdict == "fixed" else "neutral"
    cells = [
        f"{link}<small>{_text(result.scenario.hazard)}</small>",
        *(f"{_text(side.summary)}<small>{_text(side.complaint)}</small>" for side in result.sides.values()),
        *[_text(device_label(result))] * devices,
        f'<span class="verdict {tone}">{result.verdict}</span>',
    ]
    return "<tr>" + "".join(f"<td>{cell}" for cell in cells)


def _section(number: int, result: Result) -> Iterator[str]:
    if sides := _troubled_sides(result):
        yield f'<section id="scenario-{number}"><h2>{_text(result.scenario.name)}</h2>'
        for side, outcome in sides.items():
            is_open = " open" if outcome.failures or (result.failed and outcome is result.telling_side) else ""
            title = "Stock" if side == "stock" else "With ftsafe"
            yield f"<details{is_open}><summary>{title}: {_text(outcome.summary)}</summary>"
            yield f"<pre>{_text(explain(result, outcome, interleavings=False))}</pre>"
            for failure in outcome.failures:
                yield from _interleaving(result, failure)
            yield "</details>"
        yield "</section>"


def _interleaving(result: Result, failure: dict[str, Any]) -> Iterator[str]:
    """One column for each thread and one row for each turn, so that time runs down the page."""
    threads = sorted({stretch["thread"] for stretch in failure["interleaving"]})
    yield f"<p>Forced switches: {failure['switches']}. Time runs downwards."
    yield f"Replay with <code>{_text(replay_command(result, failure['token']))}</code></p>"
    yield f'<div class=wide><table class=threads style="min-width: {20 * len(threads)}rem"><thead><tr>'
    yield "".join(f"<th>{_text(failure['threads'][thread])}" for thread in threads) + "<tbody>"
    for stretch in failure["interleaving"]:
        cells = (f"<td class=turn>{_turn(stretch)}" if each == stretch["thread"] else "<td>" for each in threads)
        yield "<tr>" + "".join(cells)
    yield "</table></div>"
    for owner, stack in failure["stacks"].items():
        yield f"<h3>{_text(owner)}</h3><pre>{_text(stack)}</pre>"
    yield from (f"<p>{_text(note)}</p>" for note in failure["notes"])


def _turn(stretch: dict[str, Any]) -> str:
    parts = []
    for line in (Line(**fields) for fields in stretch["lines"]):
        if line.hidden_before:
            parts.append(f"<div class=quiet>&hellip; {line.hidden_before} steps</div>")
        where = f'<span class=quiet title="{_text(line.file)}, in {_text(line.function)}">{_text(line.where)}</span>'
        parts.append(f"<div class=line>{where} {_text(line.source or line.function)}</div>")
    parts.append(f"<div class=ending>{_text(stretch['ending'])}</div>")
    if len(stretch["stack"]) > 1:
        parts.append(f"<div class=quiet>in {_text(call_chain(stretch['stack']))}</div>")
    return "".join(parts)
