"""One side of a run: imports the libraries once, then forks a process for each scenario.

It reads its work as one line of JSON and writes one line for each outcome. It never starts a thread or runs a
tensor operation, so forking is safe. CUDA does not survive a fork, and merely importing a library can start it, so
the server hides the GPUs from itself, and a scenario that may want one gets a new interpreter.

It stops, killing the scenario's whole process group, on SIGTERM or when its input closes, which happens however the
runner dies.
"""

import json
import os
import select
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from ftsafe._libraries import CORE
from ftsafe.stress.runner import child
from ftsafe.stress.runner.discovery import Scenario
from ftsafe.stress.runner.results import Options, Outcome

_SAFE_TO_PRELOAD = (*CORE, "numpy", "safetensors", "tokenizers", "tqdm", "huggingface_hub")
_BEHIND_TINY_MODELS = {
    "tiny_llama": ("transformers", "LlamaForCausalLM"),
    "unseeded_llama": ("transformers", "LlamaForCausalLM"),
    "llama_config": ("transformers", "LlamaForCausalLM"),
    "tiny_unet": ("diffusers", "UNet2DModel"),
}
_ENVIRONMENT = dict(os.environ)
"""As it was before the GPUs were hidden."""
_GRACE = 5
"""Seconds that a process gets, past its time limit, to write its stacks."""


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    listed, shimmed, settings = json.loads(sys.stdin.readline())
    scenarios, options = [Scenario(**fields) for fields in listed], Options(**settings)

    child.take_side(shimmed)
    can_fork = sys.platform == "linux"  # elsewhere, system libraries do not survive a fork without an exec
    forked = [scenario for scenario in scenarios if can_fork and not scenario.is_fresh]
    if any(module.partition(".")[0] in CORE for module, _ in _imports(forked)) and _has_gpu():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        forked = [scenario for scenario in forked if not _may_want_gpu(scenario, options)]
    for module, name in _imports(forked):
        with suppress(Exception):  # the scenario meets the same error, and reports it
            __import__(module, fromlist=[name] if name else [])
    for scenario in scenarios:
        fresh = scenario not in forked
        with tempfile.TemporaryDirectory(prefix="ftsafe-stress-", ignore_cleanup_errors=True) as name:
            started = time.monotonic()
            status = _supervise(scenario, shimmed, options, Path(name), fresh, replies.fileno())
            outcome = _collect(Path(name), status, options)
            outcome.seconds = round(time.monotonic() - started, 3)
        print(json.dumps(asdict(outcome)), file=replies, flush=True)
    os._exit(0)  # tearing the libraries down would take a second or two


def _imports(scenarios: list[Scenario]) -> list[tuple[str, str]]:
    wanted: list[tuple[str, str]] = []
    for scenario in scenarios:
        for module, name in scenario.imports:
            if module.partition(".")[0] in _SAFE_TO_PRELOAD:
                wanted.append((module, name))
            elif "ftsafe.stress.models" in (module, f"{module}.{name}"):
                source = Path(scenario.path).read_bytes()
                wanted += [found for helper, found in _BEHIND_TINY_MODELS.items() if helper.encode() in source]
    return wanted


def _has_gpu() -> bool:
    """Ask in a child, since the question itself can start CUDA."""
    try:
        import torch
    except Exception:
        return False
    if not (pid := os.fork()):
        try:
            os._exit(int(torch.cuda.device_count() > 0))
        finally:
            os._exit(0)
    return os.waitpid(pid, 0)[1] != 0


def _may_want_gpu(scenario: Scenario, options: Options) -> bool:
    return not scenario.is_built_in or (scenario.uses_device and options.device not in ("sim", "cpu"))


def _supervise(
    scenario: Scenario, shimmed: bool, options: Options, folder: Path, fresh: bool, replies: int
) -> int | None:
    """Return the process's exit code, or None if it had to be killed."""
    sys.stdout.flush()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until there is a group to kill
    if not (pid := os.fork()):
        os.close(replies)
        _become(scenario, shimmed, options, folder, fresh)
    try:
        with suppress(OSError):  # the child does the same, and may have been first
            os.setpgid(pid, pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        deadline = time.monotonic() + options.timeout + _GRACE
        while time.monotonic() < deadline:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            if select.select([sys.stdin], [], [], 0.02)[0]:
                sys.exit(1)
        return None
    finally:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)


def _become(scenario: Scenario, shimmed: bool, options: Options, folder: Path, fresh: bool) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open(folder / child.OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        if fresh:
            work = json.dumps([asdict(scenario), shimmed, asdict(options), str(folder)])
            os.execve(sys.executable, [sys.executable, "-P", "-m", child.__name__, work], _ENVIRONMENT)
        child.run_and_exit(scenario, shimmed, options, folder)
    finally:
        os._exit(1)


def _collect(folder: Path, exit_code: int | None, options: Options) -> Outcome:
    def text(name: str) -> str:
        return (folder / name).read_text(errors="replace").strip() if (folder / name).exists() else ""

    if finished := text(child.OUTCOME):
        outcome = Outcome(**json.loads(finished))
    elif text(child.HANG) or exit_code is None:
        outcome = Outcome("hung", f"no end after {options.timeout:g} s", text(child.HANG))
    elif exit_code < 0:
        names = {number.value: number.name for number in signal.Signals}
        outcome = Outcome("crashed", f"killed by {names.get(-exit_code, f'signal {-exit_code}')}", text(child.CRASH))
    else:
        outcome = Outcome("crashed", f"exited with status {exit_code} before the scenario ended")
    if outcome.state not in ("passed", "skipped") and (output := text(child.OUTPUT)):
        outcome.details = f"{outcome.details}\n\nEnd of the output:\n{output[-3000:]}".strip()
    return outcome


if __name__ == "__main__":
    serve()
