"""`ftsafe shims`: every shim, and what becomes of it with the libraries that are installed here."""

import argparse
import warnings

import ftsafe
from ftsafe.cli import UsageError
from ftsafe.diagnose.shim_status import status_after_imports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-import", action="store_true", help="do not import the libraries: quick, but less exact")


def execute(arguments: argparse.Namespace) -> int:
    try:
        ftsafe.install()
    except ValueError as error:
        raise UsageError(str(error)) from None
    with warnings.catch_warnings(action="ignore"):
        statuses = ftsafe.status() if arguments.no_import else status_after_imports()
    width = max(map(len, statuses))
    for name, shim in sorted(statuses.items()):
        print(f"{name:{width}}  {shim.state:10}  {shim.hazard}")
        if shim.reason:
            print(f"{'':{width + 14}}({shim.reason})")
    return 0
