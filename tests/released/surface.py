"""Print the public surface as JSON. surface.json is this program's output at the last release."""

import inspect
import json
import re
import subprocess
import sys

import ftsafe
import ftsafe.stress


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [
        [
            each.name,
            each.kind.name,
            None if each.default is each.empty else re.sub(" at 0x[0-9a-f]+", "", repr(each.default)),
        ]
        for each in found
    ]


def callables():
    for package in (ftsafe, ftsafe.stress):
        for name in package.__all__:
            value = getattr(package, name)
            is_error = isinstance(value, type) and issubclass(value, BaseException)
            yield f"{package.__name__}.{name}", [] if is_error else parameters(value)
            for member, method in vars(value).items() if isinstance(value, type) else ():
                if inspect.isfunction(method) and not member.startswith("_"):
                    yield f"{package.__name__}.{name}.{member}", parameters(method)


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "ftsafe", *arguments], capture_output=True, text=True).stdout


if __name__ == "__main__":
    commands = ("audit", "doctor", "run", "shims", "stress")
    names = [f"{name} {flag}" for name in commands for flag in re.findall(r"(?<=[ \[])--?[a-z-]+", command(name, "-h"))]
    names += [f"scenario {line.split()[0]}" for line in command("stress", "--list").splitlines()]
    names += [f"shim {name}" for name in ftsafe.status()]
    print(json.dumps({"names": sorted(set(names)), "callables": dict(callables())}))
