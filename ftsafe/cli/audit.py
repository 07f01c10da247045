"""`ftsafe audit`: read source for changes to shared state."""

import argparse
import json
import sys
from dataclasses import asdict

from ftsafe.cli import UsageError
from ftsafe.diagnose.audit.scan import Audit, Finding, audit

FORMAT = 1
SET_THEN_CALL = "pass it as an argument, or use ftsafe.per_thread, or put both steps inside ftsafe.exclusive"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("targets", nargs="+", metavar="PACKAGE|PATH", help="read, and never imported or run")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--check", action="store_true", help="show only what is unexplained, and exit 1 if there is any"
    )


def execute(arguments: argparse.Namespace) -> int:
    try:
        result = audit(*arguments.targets)
    except LookupError as error:
        raise UsageError(error) from None
    problems = [f"{file} {why}" for file, why in result.unreadable.items()]
    if not result.files:
        raise UsageError("; ".join(problems))
    for problem in problems:
        print(f"ftsafe audit: {problem}", file=sys.stderr)

    shown = result.unexplained if arguments.check else result.findings
    if arguments.json:
        findings = [asdict(finding) for finding in shown]
        document = {"format": FORMAT, "files": result.files, "findings": findings, "unreadable": result.unreadable}
        print(json.dumps(document, indent=2))
    else:
        text = "\n".join([*map(_describe, shown), _totals(result)])
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    return int(arguments.check and bool(shown or problems))


def _describe(finding: Finding) -> str:
    targets = ", ".join(finding.targets[:4]) + (", ..." if len(finding.targets) > 4 else "")
    line = f"{finding.file}:{finding.line}: {finding.kind} in {finding.function}: {targets}"
    if finding.kind == "set-then-call" and not finding.reason:
        return f"{line}\n    {SET_THEN_CALL}"
    if finding.shim:
        return f"{line}\n    covered by {finding.shim}"
    return f"{line}\n    no shim: {finding.reason}" if finding.reason else line


def _totals(result: Audit) -> str:
    total, unexplained = len(result.findings), len(result.unexplained)
    shimmed = sum(finding.shim is not None for finding in result.findings)
    return (
        f"{total} finding{'s' * (total != 1)} in {result.files} file{'s' * (result.files != 1)}: "
        f"{shimmed} covered by a shim, {total - shimmed - unexplained} with a reason, {unexplained} unexplained"
    )
