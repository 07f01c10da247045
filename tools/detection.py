"""How many of the stress scenarios the race detector flags on the stock libraries, and that it flags none with ftsafe.

    make detection [ARGS="peft torch.jit"]

For the first column a scenario's threads never meet. They run one after another, and only the start and the end of a
thread order anything: the scenario's events and barriers are taken out. With ftsafe it runs both so and as written.
The exit status is 1 if under 90% of the watched scenarios are flagged, or any is with ftsafe.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import contextmanager, suppress
from functools import partial
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import ftsafe
from ftsafe.diagnose.detector import history
from ftsafe.diagnose.detector.session import watching
from ftsafe.stress.runner.discovery import select
from ftsafe.stress.trial import Skipped, Trial

TIME_LIMIT = 120
# Model-labelled, from what each scenario races over. Every other scenario counts as watched, so a new one does too.
NOT_WATCHED = {
    "a device, its streams or its allocator": """
        torch.backward_allow_mutation torch.backward_nested_flags torch.backward_sees_blocks torch.capture_beside_random
        torch.copy_blocks_others torch.cuda_linalg torch.device_compute torch.device_copies torch.device_lock
        torch.empty_cache_during_capture torch.empty_cache_stalls_casts torch.graph_capture torch.graph_trees
        torch.hammer_captures torch.hammer_copies torch.peer_copies torch.pool_after_capture torch.pool_input_order
        torch.pool_janitor torch.pool_streams torch.tensor_subclass_on_device torch.two_captures
    """,
    "state in C++ or Rust": """
        torch.autocast_cache torch.compile_on_threads torch.pool_leftover_modes torch.profiler torch.profiler_stop
        tokenizers.already_borrowed
    """,
    "the GIL": "tokenizers.gil triton.gil",
    "files or imports": "accelerate.offload_index diffusers.remote_code transformers.remote_code torch.first_import",
    "the garbage collector": "accelerate.release_memory torch.gc_paused",
    "accelerate's singletons": "accelerate.accumulation accelerate.state transformers.training_arguments",
    "another object inside a library": """
        huggingface_hub.shared_client torch.hook_ids torch.sparse_checks tqdm.class_lock transformers.chat_template
        transformers.sequence_bias triton.autotuner
    """,
}
WHY_NOT = {name: why for why, names in NOT_WATCHED.items() for name in names.split()}
left_waiting = []


class NoMeeting:
    """Stands for a scenario's events and barriers."""

    def __init__(self, *args, **options):
        self._is_set = False

    def set(self):
        self._is_set = True

    def is_set(self):
        return self._is_set

    def wait(self, timeout=None):
        return True

    def abort(self):
        pass


class Waiting:
    """A thread that does its job when it is told to, through a pipe, which the detector does not follow."""

    def __init__(self, trial, job):
        self._go, self._done, self.has_run = os.pipe(), os.pipe(), False
        self.thread = Trial._start(trial, partial(self._in_its_turn, job))

    def _in_its_turn(self, job):
        os.read(self._go[0], 1)
        try:
            job()
        finally:
            os.write(self._done[1], b".")

    def run(self):
        if not self.has_run:
            self.has_run = True
            os.write(self._go[1], b".")
            os.read(self._done[0], 1)

    def join(self):
        self.run()
        self.thread.join()


class AsWritten(Trial):
    def in_turn(self, *jobs):
        threads = [Waiting(self, job) for job in jobs]
        for thread in threads:
            thread.run()
        for thread in threads:
            thread.join()

    def explore(self, *threads, setup=lambda: None, check=None, schedules=0):
        """The explorer's own switches would order everything."""
        made = setup()
        self.in_turn(*(partial(job, made) if signature(job).parameters else job for job in threads))


class OneAfterAnother(AsWritten):
    together = AsWritten.in_turn

    def hammer(self, job, *, threads=None):
        self.in_turn(*(partial(job, number) for number in range(min(threads or self.threads, self.threads))))

    def crossed(self, first, second, first_view=lambda: None, second_view=lambda: None):
        self.in_turn(partial(inside, first, first_view), partial(inside, second, second_view))

    @contextmanager
    def beside(self, block, owner_view=lambda: None):
        (owner := Waiting(self, partial(inside, block, owner_view))).run()
        yield
        owner.join()

    def interject(self, job):
        """The job runs once it is joined. A join on the same line only forces the meeting, so it orders nothing."""
        other, place = Waiting(self, job), line_of(sys._getframe(1))
        left_waiting.append(other)
        return SimpleNamespace(join=lambda: other.run() if line_of(sys._getframe(1)) == place else other.join())


def line_of(frame):
    return frame.f_code, frame.f_lineno


def inside(block, view):
    with block():
        view()


def take_meetings_out():
    without = SimpleNamespace(**{**vars(threading), "Event": NoMeeting, "Barrier": NoMeeting})
    for name, module in list(sys.modules.items()):
        if name.startswith("ftsafe.stress.scenarios."):
            replacements = {"Event": NoMeeting, "Barrier": NoMeeting, "threading": without}
            vars(module).update({key: value for key, value in replacements.items() if key in vars(module)})


def run_forked(scenario, kind, shimmed, found):
    """Return what was flagged, and a note if the scenario did not run to its end."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        note = ""
        try:
            signal.alarm(TIME_LIMIT)
            for stream in 1, 2:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            history.forget()
            with tempfile.TemporaryDirectory() as folder:
                module = importlib.import_module(f"ftsafe.stress.scenarios.{scenario.name}")
                if kind is OneAfterAnother:
                    take_meetings_out()
                module.scenario(trial := kind(Path(folder), shimmed, seconds=0.1, requested_device="sim"))
                for other in left_waiting:
                    other.join()
                note = "skipped" if trial.skipped else ""
        except (Skipped, ImportError):
            note = "skipped"
        except BaseException as error:
            note = f"ended by {type(error).__name__}"
        finally:
            os.write(writer, json.dumps([list(dict.fromkeys(found))[:20], note]).encode())
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader, "rb") as answer:
        return json.loads(answer.read() or b'[[], "hung or crashed"]')


def one_side(shimmed, names):
    found = []
    warnings.filterwarnings("ignore", ".*use of fork")
    with watching(lambda race: found.append(race["state"]), lambda problem: found.append(f"PROBLEM {problem}")):
        if shimmed:
            ftsafe.install()
        scenarios = [scenario for scenario in select(names) if not scenario.is_fresh]
        for module, name in [
            ("transformers", "LlamaForCausalLM"),
            *(each for one in scenarios for each in one.imports),
        ]:
            with suppress(Exception):
                if not module.startswith("ftsafe"):
                    __import__(module, fromlist=[name] if name else [])
        for scenario in scenarios:
            kinds = [OneAfterAnother] * (scenario.name not in WHY_NOT) + [AsWritten] * shimmed
            results = [run_forked(scenario, kind, shimmed, found) for kind in kinds]
            states, notes = [state for each, _ in results for state in each], [note for _, note in results if note]
            print(json.dumps([scenario.name, list(dict.fromkeys(states)), ", ".join(dict.fromkeys(notes))]), flush=True)
    os._exit(0)


def results_of(side, names):
    environment = {"OMP_NUM_THREADS": "1", **os.environ, "FTSAFE_AUTO": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, __file__, side, *names]
    lines = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {name: (states, note) for name, states, note in map(json.loads, lines.splitlines())}


def cell(states, note):
    more = f" and {len(states) - 2} more" * (len(states) > 2)
    return "; ".join(filter(None, [", ".join(states[:2]) + more, note])) or "nothing"


def main(names):
    stock, shimmed = results_of("--stock", names), results_of("--shimmed", names)
    print("| Scenario | Flagged on stock, one thread after another | Flagged with ftsafe |\n|---|---|---|")
    for name in stock:
        on_stock = f"(not watched: {WHY_NOT[name]})" if name in WHY_NOT else cell(*stock[name])
        print(f"| {name} | {on_stock} | {cell(*shimmed[name])} |")
    watched = [name for name in stock if name not in WHY_NOT and stock[name][1] != "skipped"]
    missed = [name for name in watched if all(state.startswith("PROBLEM") for state in stock[name][0])]
    ran = [name for name, (_, note) in shimmed.items() if note != "skipped"]
    wrong = [name for name in ran if shimmed[name][0]]
    print(f"\nOn stock: {len(watched) - len(missed)} of {len(watched)} watched scenarios flagged. Missed: {missed}")
    print(f"With ftsafe: {len(wrong)} of {len(ran)} scenarios flagged: {wrong}")
    return int(bool(wrong) or len(missed) > len(watched) / 10)


if __name__ == "__main__":
    if sys.argv[1:2] in (["--stock"], ["--shimmed"]):
        one_side(sys.argv[1] == "--shimmed", sys.argv[2:])
    sys.exit(main(sys.argv[1:]))
