"""Run the libraries' own tests with and without FTSAFE_AUTO=1, and compare the outcomes.

The tests come from the installed versions' source distributions or, where those have none, from their git tags. They
are kept beside the stacks, and so are stock's outcomes, which are reused until the tests or a package change.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from importlib.metadata import distributions
from pathlib import Path
from xml.etree import ElementTree

from stack import CHECKOUT, HOME, digest, find_uv

FOLDER = HOME / "upstream"
OWN = CHECKOUT / "tools" / "upstream_tests"
REPOSITORIES = {
    "diffusers": ("https://github.com/huggingface/diffusers", "v"),
    "torch": ("https://github.com/pytorch/pytorch", "v"),
    "lightning": ("https://github.com/Lightning-AI/pytorch-lightning", ""),
}
"""Each with what its tags have before the version."""
CLIENTS = ("timm", "lightning")
SUITES = {
    "accelerate": "tests/test_*.py",
    "transformers": "tests/test_monkey_patching.py",
    "peft": """
        tests/test_custom_models.py tests/test_config.py tests/test_initialization.py tests/test_low_level_api.py
        tests/test_mixed.py tests/test_helpers.py tests/test_lora_variants.py
    """,
    "diffusers": """
        tests/hooks/test_hooks.py tests/models/test_layers_utils.py tests/others/test_config.py
        tests/models/unets/test_models_unet_2d.py tests/models/autoencoders/test_models_vq.py
        tests/pipelines/ddim/test_ddim.py tests/schedulers/test_scheduler_ddim.py
    """,
    "torch": """
        test/test_modules.py test/nn/test_module_hooks.py test/nn/test_parametrization.py test/nn/test_lazy_modules.py
        test/nn/test_load_state_dict.py test/test_stateless.py test/test_autocast.py test/test_serialization.py
        test/test_fx.py
    """,
    "timm": "tests/test_models.py tests/test_layers.py tests/test_utils.py",
    "lightning": """
        tests/tests_pytorch/core/test_lightning_module.py tests/tests_pytorch/models/test_hooks.py
        tests/tests_pytorch/models/test_hparams.py tests/tests_pytorch/utilities/test_model_helpers.py
        tests/tests_pytorch/plugins/precision/test_half.py tests/tests_fabric/utilities/test_seed.py
    """,
}
DRIVERS = {"transformers": sorted(OWN.glob("test_common_*.py")), "torch": [OWN / "test_shipped_modules.py"]}
# These launch the example scripts, which download data sets.
LEFT_OUT = {"test_examples.py"}
# Each has thousands of combinations, of which a fixed sample runs.
ONE_IN = {"test_custom_models.py": 8, "test_modules.py": 8, "test_models.py": 150}
USES_THE_HUB = {"test_common_tokenizers.py"}


def source_of(library):
    """Return the folder with the tests of the installed release, or None if they cannot be downloaded."""
    release = next(distributions(name=library, path=search_path(library))).version.partition("+")[0]
    folder = FOLDER / f"{library}-{release}"
    if not folder.exists() and library in REPOSITORIES:
        address, prefix = REPOSITORIES[library]
        subprocess.run(["git", "clone", "-q", "--depth=1", f"--branch={prefix}{release}", address, folder])
    elif not folder.exists():
        options = ["-q", "--no-deps", "--no-binary", library, "-d", FOLDER, f"{library}=={release}"]
        if subprocess.run([find_uv(), "tool", "run", "-q", "pip", "download", *options]).returncode == 0:
            with tarfile.open(f"{folder}.tar.gz") as archive:
                archive.extractall(FOLDER, filter="data")
            (folder / "tests" / "__init__.py").touch()  # distributions leave it out, and the tests import each other
    return folder if folder.exists() else None


def files_of(library, source):
    found = [file for pattern in SUITES[library].split() for file in sorted(source.glob(pattern))]
    return [file for file in found if file.name not in LEFT_OUT] + DRIVERS.get(library, [])


def run(library, file, source, is_shimmed):
    """Return each test's outcome and message."""
    with tempfile.TemporaryDirectory() as scratch:
        # Only the tests: some name their fixtures from the project's root, where the library's source may lie too.
        tests = Path(scratch, "test" if (source / "test").exists() else "tests")
        tests.symlink_to(source / tests.name)
        target = file if file.is_relative_to(OWN) else Path(scratch, file.relative_to(source))
        environment = {
            **os.environ,
            "FTSAFE_AUTO": str(int(is_shimmed)),
            "PYTHONPATH": os.pathsep.join(
                map(str, [packages(library), OWN, scratch, *[tests] * (library == "lightning")])
            ),
            "PYTHONHASHSEED": "0",
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": str(int(file.name not in USES_THE_HUB)),
            "TRANSFORMERS_TEST_DEVICE": "cpu",
            "UPSTREAM_ONE_IN": str(ONE_IN.get(file.name, 1)),
        }
        options = f"-q -p repeatable -p no:cacheprovider --noconftest -c {os.devnull} --timeout=600 --tb=line"
        command = [sys.executable, "-m", "pytest", *options.split(), "--junitxml=report.xml", "--rootdir=.", target]
        subprocess.run(command, cwd=scratch, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        return outcomes_in(Path(scratch, "report.xml"))


def outcomes_in(report):
    if not report.exists():
        return {"the whole file": ["crashed", ""]}
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        marks = [[mark.tag, mark.get("message", "")] for mark in case if mark.tag in ("failure", "error", "skipped")]
        outcomes[f"{case.get('classname')}.{case.get('name')}"] = marks[0] if marks else ["passed", ""]
    return outcomes


def on_stock(library, file, source):
    installed = sorted((each.name, each.version) for each in distributions(path=search_path(library)))
    state = digest(sys.version, installed, source, file.read_text(), ONE_IN.get(file.name))
    kept = FOLDER / "stock" / f"{source.name}-{file.stem}-{state[:12]}.json"
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(run(library, file, source, is_shimmed=False)))
    return json.loads(kept.read_text())


def packages(library):
    return FOLDER / f"{'clients' if library in CLIENTS else 'packages'}-{sys.implementation.cache_tag}{sys.abiflags}"


def search_path(library):
    return [*sys.path, str(packages(library))]


def differences(stock, shimmed):
    for test in sorted({*stock, *shimmed}):
        (before, _), (after, message) = (side.get(test, ["absent", ""]) for side in (stock, shimmed))
        if before != after:
            yield f"  DIFFERS {test}: {before} on stock, {after} under ftsafe {message[:300]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the test files whose library or path has one of these")
    parser.add_argument("--source", action="append", default=[], metavar="LIBRARY=FOLDER", help="use this source tree")
    parser.add_argument("--stock-only", action="store_true", help="record stock's outcomes, and compare nothing")
    args = parser.parse_args()
    given = {library: Path(folder).resolve() for library, _, folder in (text.partition("=") for text in args.source)}
    for library, folder in given.items():
        if library not in SUITES or not folder.is_dir():
            parser.error(f"--source takes one of {', '.join(SUITES)} and a folder, not {library}={folder}")

    FOLDER.mkdir(parents=True, exist_ok=True)
    for library, requirements in {"torch": "upstream.txt", CLIENTS[0]: "clients.txt"}.items():
        install = ["pip", "install", "-q", "--no-deps", "-p", sys.executable, "--target", packages(library)]
        subprocess.run([find_uv(), *install, "-r", CHECKOUT / "requirements" / requirements], check=True)
    total, differing = Counter(), 0
    for library in SUITES:
        if (source := given.get(library) or source_of(library)) is None:
            print(f"{library}: its repository's tests were NOT RUN; give --source {library}=FOLDER.", flush=True)
            if library != "torch":
                continue
            source = OWN  # its driver needs only the wheel
        for file in files_of(library, source):
            if args.words and not any(word in f"{library}/{file.name}" for word in args.words):
                continue
            stock = on_stock(library, file, source)
            counts = Counter(outcome for outcome, _ in stock.values())
            total += counts
            found = [] if args.stock_only else list(differences(stock, run(library, file, source, is_shimmed=True)))
            differing += len(found)
            print(f"{library}/{file.name}: {dict(counts)}", *found, sep="\n", flush=True)
    print(f"On stock: {dict(total)}." + f" Outcomes that differ under ftsafe: {differing}." * (not args.stock_only))
    return 1 if differing or not total["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
