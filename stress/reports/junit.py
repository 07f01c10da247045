"""A run as JUnit XML: one test case for each scenario, which fails when the scenario fails under ftsafe."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ftsafe.stress.reports.text import explain, printable
from ftsafe.stress.runner.results import Run

_ELEMENTS = {"still racing": "failure", "crashed": "error", "hung": "error", "error": "error", "skipped": "skipped"}


def render(run: Run) -> str:
    kinds = [_ELEMENTS.get(result.verdict) for result in run.results]
    totals = {
        "tests": str(len(kinds)),
        "failures": str(kinds.count("failure")),
        "errors": str(kinds.count("error")),
        "time": str(run.seconds),
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, name="ftsafe stress", skipped=str(kinds.count("skipped")))
    properties = SubElement(suite, "properties")
    for name, value in {**run.versions, "GIL": run.gil, **run.selection}.items():
        SubElement(properties, "property", name=name, value=printable(value))
    for result, kind in zip(run.results, kinds, strict=True):
        seconds = f"{result.stock.seconds + result.ftsafe.seconds:.3f}"
        case = SubElement(suite, "testcase", classname="ftsafe.stress", name=printable(result.scenario.name))
        case.set("time", seconds)
        if kind:
            message = printable(f"{result.verdict}: {result.telling_side.complaint}")
            SubElement(case, kind, message=message).text = printable(explain(result, result.telling_side))
        output = f"{result.verdict}\nftsafe: {result.ftsafe.summary}\nstock: {result.stock.summary}\n"
        SubElement(case, "system-out").text = printable(output + explain(result, result.stock))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'
