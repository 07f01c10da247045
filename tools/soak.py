"""32 threads load, serve, change what they serve, tokenize, train, fork, raise, and turn shims on and off, all at once.

    python tools/soak.py [--minutes 10] [--service]

With --service, they are clients of examples/serve.py instead, which must also log no warning.
The process is frozen first, where `ftsafe.freeze` can do that.
Every result is checked against the same work done alone. It fails on a wrong result, on a job that hangs, and
if memory or the thread count grow between the run's second quarter and its last, or ftsafe's tables over the run.
"""

import argparse
import copy
import faulthandler
import gc
import itertools
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import psutil
import service_clients
import torch
from accelerate import Accelerator, init_empty_weights
from accelerate.utils import patch_environment
from torch import nn
from transformers import AutoTokenizer, LlamaForCausalLM

import ftsafe
from ftsafe._process import fork
from ftsafe._sync import request
from ftsafe.stress.models import tiny_llama, token_ids
from ftsafe.stress.trial import identical

THREADS = 32
HANG_SECONDS = 120
CHILD_SECONDS = 20
# The jobs are correct without these, so they can come and go while the jobs run. They share targets with the rest.
TOGGLED = ["diffusers", "peft", "tqdm", "torch.module_to", "torch.hook_ids", "torch.hooks_in_forward", "torch.export"]
NEEDED = [name for name in ftsafe.status() if name not in TOGGLED and name.partition(".")[0] not in TOGGLED]
stuck_children = []


def exit_code_of(pid):
    """A child that waits in Python, as for one of ftsafe's locks, answers a signal with a failure.

    One that does not answer waits for a lock inside the interpreter or torch, which any fork of a busy process can
    leave held (docs/limits.md). Those are counted apart.
    """
    child = psutil.Process(pid)
    for last_call in (None, signal.SIGUSR1):
        with suppress(psutil.TimeoutExpired):
            if last_call:
                child.send_signal(last_call)
            return int(child.wait(CHILD_SECONDS))
    stuck_children.append(pid)
    child.kill()
    child.wait()
    return 0


def changing(make, inputs, answer_of=lambda output: output):
    """Return a model, a job that calls it and says whether one whole version answered, and a job that changes it."""
    served, versions = make(), [make() for _ in range(2)]
    with torch.no_grad():
        for weight in versions[1].parameters():
            weight.add_(0.5)
    answers, turns = [answer_of(each(inputs)).detach() for each in versions], itertools.count()
    served.load_state_dict(versions[0].state_dict())

    def change():
        turn = next(turns)
        served.load_state_dict(copy.deepcopy(versions[turn % 2].state_dict()), assign=turn % 3 == 0)
        with ftsafe.exclusive(served):
            served.double().train().eval().float()

    return served, torch.no_grad()(lambda: any(map(answer_of(served(inputs)).equal, answers))), change


def make_jobs(folder):
    model = tiny_llama(tie_word_embeddings=True)
    model.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    replicas, one_fork_at_a_time = ftsafe.per_thread(model), threading.Lock()

    def load(dtype):
        return LlamaForCausalLM.from_pretrained(folder, dtype=dtype).state_dict()

    def generate(**options):
        with ftsafe.rng(1):
            return model.generate(token_ids(0), max_new_tokens=4, **options)

    def train(precision):
        with ftsafe.rng(2), ftsafe.accelerator_scope():
            accelerator = Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2)
            net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
            net, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1))
            for _ in range(4):
                with accelerator.accumulate(net):
                    accelerator.backward(net(torch.randn(2, 4)).sum())
                    optimizer.step()
                    optimizer.zero_grad()
            return net.state_dict()

    def bystand():
        layer = nn.Linear(2, 2)
        layer.register_forward_hook(lambda *_: None)
        return layer.double()(torch.ones(2).double()).device, torch.ones(1).dtype, "SOAK" in os.environ

    def fork_a_child():
        with one_fork_at_a_time:  # filelock, which the libraries import, refuses two at once
            pid = os.fork()
        if not pid:
            with suppress(BaseException), ftsafe.default_dtype("bf16"), ftsafe.exclusive(model), init_empty_weights():
                os._exit(0 if nn.Linear(2, 2).weight.dtype == torch.bfloat16 else 1)
            os._exit(2)
        return exit_code_of(pid)

    def fail():
        with suppress(ValueError):
            load(torch.int8)
        with suppress(IndexError), ftsafe.default_dtype("fp16"), patch_environment(soak_inner=1), init_empty_weights():
            model(token_ids(0) + 10_000)
        return bystand()

    def toggle():
        ftsafe.install(only=TOGGLED)
        with ftsafe.patched():
            ftsafe.uninstall()
        return [shim.name for shim in ftsafe.status().values() if shim.state == "failed"]

    def use_a_pool():
        with ftsafe.DevicePool({"cpu": 1}) as pool, ftsafe.default_dtype("fp64"):
            return pool.submit(torch.ones, 2).result()

    llama, call_llama, change_llama = changing(tiny_llama, token_ids(3), lambda output: output.logits)
    plain, call_plain, change_plain = changing(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(4))
    os.environ["SOAK"] = "1"
    return (model, llama, plain), {
        "call a changing Llama": call_llama,
        "change the Llama": change_llama,
        "call a changing module": call_plain,
        "change the module": change_plain,
        "load bf16": partial(load, torch.bfloat16),
        "load fp64": partial(load, torch.float64),
        "forward": lambda: model(token_ids(1)).logits,
        "hidden states": lambda: model(token_ids(1), output_hidden_states=True).hidden_states,
        "replica": lambda: replicas.get()(token_ids(2)).logits,
        "sample": partial(generate, do_sample=True),
        "early exit": partial(generate, assistant_early_exit=1),
        "tokenize short": lambda: tokenizer("many threads " * 9, truncation=True, max_length=6)["input_ids"],
        "tokenize padded": lambda: tokenizer("many threads", padding="max_length", max_length=9)["input_ids"],
        "train": partial(train, "no"),
        "train bf16": partial(train, "bf16"),
        "bystand": bystand,
        "fork": fork_a_child,
        "raise": fail,
        "install": toggle,
        "pool": use_a_pool,
    }


def gauges():
    gc.collect()
    return {"MiB": psutil.Process().memory_info().rss >> 20, "threads": psutil.Process().num_threads()}


def tables():
    """Jobs in flight fill these in bursts, so they are compared at rest."""
    time.sleep(1)  # for the loaders' workers
    gc.collect()
    return {"locks": len(fork.ForkAware.living), "open scopes": len(request._open_scopes)}


def soak(step, measure, seconds):
    """Call `step(number)` over and over on each thread. Return the problems, and 40 samples of `measure()`."""
    problems, began_at, stop = [], {}, threading.Event()

    def work(number):
        while not stop.is_set():
            began_at[number] = time.monotonic()
            try:
                step(number)
            except Exception:
                problems.append(traceback.format_exc())
        del began_at[number]

    for number in range(THREADS):
        threading.Thread(target=work, args=(number,), daemon=True).start()
    samples, pause = [], threading.Event()
    while began_at or not stop.is_set():
        pause.wait(1 if stop.is_set() else seconds / 40)
        if time.monotonic() - min(began_at.copy().values(), default=time.monotonic()) > HANG_SECONDS:
            faulthandler.dump_traceback()
            return [*problems, "a job hung"], samples
        if not stop.is_set():
            samples.append(measure())
            if len(samples) == 40:
                stop.set()
    return problems, samples


def soak_libraries(folder, seconds):
    done, wrong = [Counter() for _ in range(THREADS)], []

    def step(number):
        name = list(jobs)[(number + done[number].total()) % len(jobs)]
        done[number][name] += 1
        if not identical(jobs[name](), expected[name]):
            wrong.append(f"{name}: another result than alone")

    with ftsafe.patched(only=NEEDED):
        models, jobs = make_jobs(folder)
        expected = {name: job() for name, job in jobs.items()}
        assert expected["call a changing Llama"] and expected["call a changing module"]
        with warnings.catch_warnings(action="default"):
            print("frozen" if ftsafe.freeze(*models) else "not frozen")
        problems, _ = soak(step, dict, 2)  # what is made once, on first meeting another thread
        before = tables()
        more, samples = soak(step, gauges, seconds)
        for name, size in tables().items():
            print(f"{name} at rest: {before[name]} before, {size} after")
            more += [f"{name} grew"] * (size > before[name] + THREADS)
        problems += more
    total, problems = sum(done, Counter()), problems + wrong
    print(f"{total.total()} jobs, at least {min(total.values())} of each of {len(total)} kinds; {len(problems)} wrong")
    print(f"{len(stuck_children)} of {total['fork']} forked children were stuck on a lock in C")
    if len(stuck_children) > total["fork"] / 100:
        problems.append("more than one child in a hundred was stuck")
    return problems, samples


def soak_service(folder, seconds):
    with service_clients.serving(Path(folder)) as service:
        alone, process = service.serial_run(), psutil.Process(service.pid)
        clients = [service_clients.Client(number, service, alone) for number in range(THREADS)]

        def measure():
            return {
                "MiB": process.memory_info().rss >> 20,
                "threads": process.num_threads(),
                "files": process.num_fds(),
            }

        problems, samples = soak(lambda number: clients[number].step(), measure, seconds)
        complaints = service.complaints()
    total = sum((client.done for client in clients), Counter())
    problems += [answer for client in clients for answer in client.wrong]
    print(f"{total.total()} requests, {dict(total)}; {len(problems)} wrong; {'a' if complaints else 'no'} warning")
    return [complaints[:5000], *problems] if complaints else problems, samples


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--service", action="store_true", help="soak examples/serve.py")
    options = parser.parse_args()
    torch.set_num_threads(1)
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(3))
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", ftsafe.FtsafeWarning)
    with tempfile.TemporaryDirectory() as folder:
        problems, samples = (soak_service if options.service else soak_libraries)(folder, options.minutes * 60)

    for gauge in samples[0] if len(samples) == 40 else ():
        early, late = (statistics.median(sample[gauge] for sample in part) for part in (samples[10:20], samples[30:]))
        print(f"{gauge}: {early:g} in the second quarter, {late:g} in the last")
        if late > early * 1.05 + THREADS:  # what jobs in flight hold comes and goes
            problems.append(f"{gauge} grew")
    for problem, count in Counter(problems).most_common(5):
        print(f"{count} x {problem}")
    sys.stdout.flush()
    os._exit(1 if problems else 0)  # a hung thread must not keep the verdict waiting


if __name__ == "__main__":
    main()
