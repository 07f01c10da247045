"""Try other releases of transformers and accelerate on a stack, and print the table for docs/versions.md.

    python tools/versions.py [transformers==5.0.0 ...]

Each release is installed into a folder that shadows the stack's own. Every shim must apply or say why it is not
needed, and no scenario of that library may fail with the shims on.
"""

import json
import os
import subprocess
import sys
from collections import Counter

from stack import HOME, find_uv

RELEASES = [
    *(f"transformers=={number}" for number in ("4.57.6", "5.0.0", "5.3.0", "5.10.2", "5.22.0", "5.27.1")),
    *(f"accelerate=={number}" for number in ("1.1.0", "1.16.0")),
]
STATUS = (
    "import ftsafe.auto, json; from ftsafe.diagnose.shim_status import status_after_imports; "
    "print(json.dumps([shim[:3] for shim in status_after_imports().values()]))"
)


def overlay_for(release):
    folder = HOME / "versions" / release.replace("==", "-")
    if not folder.exists():
        # transformers pins its hub client and tokenizers; accelerate's dependencies would bring a second torch.
        options = ["--no-deps"] if release.startswith("accelerate") else []
        if release.startswith("transformers==4"):  # the stack's datasets needs a newer hub client than this allows
            options.append("datasets==4.4.1")
        install = ["pip", "install", "-q", "--compile-bytecode", "-p", sys.executable, "--target", folder]
        subprocess.run([find_uv(), *install, *options, release], check=True)
    return {**os.environ, "PYTHONPATH": str(folder)}


def row_for(release):
    """Return the table's row, and whether all is well."""
    library, environment = release.partition("==")[0], overlay_for(release)
    listing = subprocess.run(
        [sys.executable, "-c", STATUS], env=environment, capture_output=True, text=True, check=True
    )
    shims = [shim for shim in json.loads(listing.stdout.splitlines()[-1]) if shim[0].startswith(f"{library}.")]
    states = Counter(state for _, state, _ in shims)
    problems = [f"{name}: {reason}" for name, state, reason in shims if state not in ("active", "not needed")]
    not_needed = ", ".join(name.partition(".")[2] for name, state, _ in shims if state == "not needed")

    stress = subprocess.run(
        [sys.executable, "-m", "ftsafe", "stress", library], env=environment, capture_output=True, text=True
    )
    if stress.returncode:
        print(stress.stdout, file=sys.stderr)
    verdicts = stress.stdout.splitlines()[-1].rpartition(" in ")[0]
    cells = [
        release.replace("==", " "),
        states["active"],
        not_needed or "none",
        "; ".join(problems) or "none",
        verdicts,
    ]
    return f"| {' | '.join(map(str, cells))} |", not problems and not stress.returncode


def main(releases):
    print("| Release | Shims active | Not needed | Cannot apply | Scenarios |\n|---|---|---|---|---|")
    failures = 0
    for release in releases or RELEASES:
        row, is_well = row_for(release)
        print(row, flush=True)
        failures += not is_well
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
