"""The example service as ftsafe's threads, under one lock, with a deep copy for each thread, and as processes.

All four run at once and are loaded in turn. Only ftsafe's and the lock's answers follow the request's seed and only
they can swap weights, so the other two do less. Then a writer is timed among readers.
"""

import copy
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import torch
import transformers
import uvicorn
from harness import MINI, SMOL, estimate, memory_mib, report

import ftsafe

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
import serve

CORES = min(len(os.sched_getaffinity(0)), 16)
CLIENTS, REQUESTS_EACH, ROUNDS = 2 * CORES, 3, 15
QUESTION = {"text": "The capital of France is", "max_new_tokens": 4}


class OneLock(serve.Unprotected):
    lock = threading.Lock()

    def reading(self):
        return self.lock


class DeepCopies(serve.Unprotected):
    own = threading.local()

    def for_this_thread(self):
        if not hasattr(self.own, "model"):
            self.own.model = copy.deepcopy(self.model)
        return self.own.model


SHARING = {"ftsafe": serve.Shared, "one lock": OneLock, "deep copies": DeepCopies, "processes": OneLock}


def run_server(variant, descriptor):
    if variant == "ftsafe":
        ftsafe.install()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    app = serve.make_app({serve.FIRST_VERSION: SMOL}, {}, MINI, SHARING[variant])
    generator = app.state.get_generator()
    if variant == "ftsafe":
        ftsafe.freeze(generator.sharing.model)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=descriptor)])


@contextmanager
def servers(variant):
    """Yield the ports and the process ids. Clients are dealt out evenly, as by a perfect load balancer."""
    with ExitStack() as started:
        ports, ids = [], []
        for _ in range(CORES if variant == "processes" else 1):
            listener = started.enter_context(socket.create_server(("127.0.0.1", 0)))
            command = [sys.executable, __file__, variant, str(listener.fileno())]
            process = started.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()]))
            started.callback(process.kill)
            ports.append(listener.getsockname()[1])
            ids.append(process.pid)
        yield ports, ids


def post(port, path="/generate", body=QUESTION):
    """Return the latency."""
    began = time.perf_counter()
    with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
    return time.perf_counter() - began


def load(ports):
    """Return the requests per second, and each one's latency."""
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        each_clients = pool.map(lambda n: [post(ports[n % len(ports)]) for _ in range(REQUESTS_EACH)], range(CLIENTS))
        latencies = list(itertools.chain(*each_clients))
    return len(latencies) / (time.perf_counter() - began), latencies


def writer_among_readers():
    """A fair lock lets a writer in once the calls in flight have ended, however many more keep coming."""
    torch.set_num_threads(1)
    model, ids = transformers.AutoModel.from_pretrained(MINI), torch.ones(1, 16, dtype=torch.long)
    calls, waits, done = [], [], threading.Event()

    @torch.no_grad()
    def read():
        while not done.is_set():
            began = time.perf_counter()
            model(ids)
            calls.append(time.perf_counter() - began)

    with ftsafe.patched(), ThreadPoolExecutor(CLIENTS) as pool:
        readers = [pool.submit(read) for _ in range(CLIENTS)]
        for _ in range(100):
            time.sleep(0.05)
            began = time.perf_counter()
            with ftsafe.exclusive(model):
                waits.append(time.perf_counter() - began)
        done.set()
        for reader in readers:
            reader.result()
    call = estimate(calls).median
    report(f"a writer's wait among {CLIENTS} readers, in calls", f"{estimate(wait / call for wait in waits):.1f}")
    report("  the longest of 100", f"{max(waits) / call:.1f}")


def main():
    with ExitStack() as running:
        variants = {variant: running.enter_context(servers(variant)) for variant in SHARING}
        for ports, _ in variants.values():
            load(ports)
        orders = [random.Random(seed).sample(list(variants), len(variants)) for seed in range(ROUNDS)]
        rounds = [{variant: load(variants[variant][0]) for variant in order} for order in orders]
        speed = estimate(each["ftsafe"][0] / each["processes"][0] for each in rounds)
        report("service: ftsafe of processes", f"{speed:.1%}", ">= 100%")
        for variant, (_, ids) in variants.items():
            speed = estimate(each[variant][0] / each["one lock"][0] for each in rounds)
            latencies = sorted(latency for each in rounds for latency in each[variant][1])
            report(f"service, {variant}: throughput over one lock", f"{speed:.2f}x")
            report(f"service, {variant}: p99 latency", f"{latencies[len(latencies) * 99 // 100] * 1e3:.0f} ms")
            report(f"service, {variant}: private memory", f"{sum(memory_mib('RssAnon', each) for each in ids):.0f} MiB")
    writer_among_readers()


if __name__ == "__main__":
    run_server(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
