"""Programs that look after their own threads, put together from parts. Each must end as it does on stock."""

import contextvars
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ftsafe
from support import EFFORT, LIMIT, spawn

pytestmark = pytest.mark.every_stack
CALLERS, ROUNDS = 2, 2
STEPS = {
    "counts": "self.calls += 0 if is_scoring else 1",
    "counts under a lock": "with self.lock: self.tokens += len(x)",
    "counts in a shared helper": "self.metrics.count()",
    "keeps a cache under a lock": "with self.lock: x = x + self.cache.setdefault(len(x), [len(x)])[0]",
    "logs under a condition": "with self.changed: self.log.append(0); self.changed.notify_all()",
    "stores an equal list": "self.sizes = [size.to(x.dtype) for size in self.sizes]; x = x * self.sizes[0]",
    "has a store that never runs": "if self.debug: self.last = x",
    "fills a temporary": "y = torch.zeros(2); y[0] = x[0]; x = x + y",
    "meets the other callers": "if not is_scoring: self.barrier.wait(5)",
    "hands a stage to a thread": "answer = queue.Queue(); self.jobs.put((x, answer)); x = answer.get(timeout=5)",
    "hands a stage to a pool": "x = self.pool.submit(self.stage, x).result(5)",
    "asks a scorer over a pipe": "if not is_scoring: x = x + self.score(x)",
}
SOURCE = """
import concurrent.futures, multiprocessing, queue, threading, torch
from torch import nn

class Metrics:
    def __init__(self):
        self.lock, self.count_so_far = threading.RLock(), 0
    def count(self):
        with self.lock:
            self.count_so_far = self.count_so_far + 1

class Stage(nn.Module):
    def forward(self, x):
        return x * 2

class Model(nn.Module):
    debug = False

    def __init__(self):
        super().__init__()
        self.stage, self.metrics, self.sizes = Stage(), Metrics(), [torch.ones(2), torch.ones(2)]
        self.calls, self.tokens, self.cache, self.log = 0, 0, {{}}, []
        self.lock, self.asking, self.changed = threading.Lock(), threading.Lock(), threading.Condition()
        self.barrier, self.jobs = threading.Barrier({callers}), queue.Queue()
        self.pool, (self.near, self.far) = concurrent.futures.ThreadPoolExecutor(1), multiprocessing.Pipe()

    def _run_stage(self):
        for x, answer in iter(self.jobs.get, None):
            answer.put(self.stage(x))

    def _run_scorer(self):
        for x in iter(self.far.recv, None):
            self.far.send(self(torch.tensor(x), is_scoring=True).sum().item())

    def score(self, x):
        with self.asking:
            self.near.send(x.tolist())
            assert self.near.poll(5), "the scorer did not answer"
            return self.near.recv()

    def forward(self, x, is_scoring=False):
{steps}
        return x.clone()

def inputs(number):
    return torch.full((2,), 1.0 + number)
"""


def run(steps, protect):
    namespace = {"__name__": "application"}
    exec(SOURCE.format(callers=CALLERS, steps="".join(f"        {STEPS[name]}\n" for name in steps)), namespace)
    model = protect(namespace["Model"]())
    protect(model.stage)

    def start(function, *args):
        return spawn(contextvars.copy_context().run, function, *args)  # which has the warnings' filters

    def serve(number):
        return [model(namespace["inputs"](number)).tolist() for _ in range(ROUNDS)]

    workers = [start(model._run_stage), start(model._run_scorer)]
    try:
        results = [caller.result(LIMIT) for caller in [start(serve, number) for number in range(CALLERS)]]
    finally:
        model.jobs.put(None), model.near.send(None), model.pool.shutdown(wait=False)
    [worker.result(LIMIT) for worker in workers]
    # Stock may lose an update of the count that no lock guards.
    return results, model.tokens, model.metrics.count_so_far, len(model.log), model.cache


@settings(max_examples=60 * EFFORT)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=6))
def test_a_thread_aware_program_ends_as_on_stock(steps):
    want = run(steps, lambda model: model)
    with warnings.catch_warnings(action="error", category=ftsafe.FtsafeWarning):
        assert run(steps, ftsafe.share) == want
