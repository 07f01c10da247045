"""The `ftsafe` command. Each subcommand is a module here with `add_arguments(parser)` and `execute(arguments)`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ftsafe import __version__

COMMANDS = {
    "run": "run a script or module with the shims on and the GIL off; --detect finds its races",
    "stress": "show each race on the stock libraries, and its fix",
    "doctor": "check this interpreter and its libraries",
    "shims": "list the shims and their state",
    "audit": "read source for changes to shared state",
}


class UsageError(Exception):
    """Bad input. The message is printed as one line, and the exit status is 2."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser("ftsafe", description="Thread safety for torch, accelerate and transformers.")
    parser.add_argument("--version", action="version", version=f"ftsafe {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:  # only the chosen command is imported
            import_module(f"{__name__}.{name}").add_arguments(subparser)
    arguments = parser.parse_args(argv)
    try:
        exit_status: int = import_module(f"{__name__}.{arguments.command}").execute(arguments)
        sys.stdout.flush()
    except UsageError as error:
        print(f"ftsafe {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `ftsafe shims | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return exit_status
