"""Stores that need no turn, and their look-alikes that do."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ftsafe
from ftsafe._models import call_sites, watching
from ftsafe._models.calls import models
from support import LIMIT, NO_STALLS, elsewhere, spawn, wait_until

pytestmark = [pytest.mark.every_stack, NO_STALLS, pytest.mark.filterwarnings("ignore:Made keeps")]
ONES = torch.ones(2)
SOURCE = """
import collections, contextlib, functools, threading, torch
from torch import nn

def synchronized(method):
    @functools.wraps(method)
    def call(self, *args):
        with self.lock:
            return method(self, *args)
    return call

class Metrics:
    def __init__(self):
        self.lock, self.total, self.latencies = threading.Lock(), 0, []

    @synchronized
    def note(self, value):
        self.latencies.append(value)
        self.trim()

    def trim(self):
        del self.latencies[:-10]

    def report(self):
        return self.total, self.latencies

class Recurrent(nn.Module):
    def forward(self, x):
        self.state = x + 1
        return self.state

class Made(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head, self.recurrent = nn.Identity(), nn.Linear(2, 2), Recurrent()
        self.lock, self.other_lock, self.again = threading.Lock(), threading.Lock(), threading.RLock()
        self.changed, self.metrics, self.local = threading.Condition(), Metrics(), threading.local()
        self.steps, self.scale, self.shape, self.stack, self.cache = 0, 2.0, (1, 2), [], {{}}
        self.hits, self.sizes, self.total = collections.Counter(), [torch.ones(2), torch.ones(2)], [0]
        self.options = self.metrics.settings = {{}}
        self.slots = threading.Semaphore(1)
        self.register_buffer("scratch", torch.zeros(2))

    @contextlib.contextmanager
    def locked(self):
        with self.lock:
            yield

    def position(self):
        return self.steps

    def forward(self, x):
        if x is not None:
{}
        return self.layer(x)
"""


def model_with(body):
    namespace = {"__name__": "application"}
    exec(SOURCE.format("".join(f"            {line}\n" for line in body.split(";"))), namespace)
    return ftsafe.share(namespace["Made"]().requires_grad_(False))


@pytest.mark.parametrize(
    "body",
    [
        "self.scale = 2.0",
        "self.shape = (1, len(x))",
        "self.sizes = [size.to(x.dtype) for size in self.sizes]",
        "self.scratch = self.scratch.to(x.device)",
        "self.register_buffer('scratch', self.scratch)",
        "self.head.float()",
        "self.cache.clear();self.cache.pop('absent', None)",
        "self.total[0] = 0",
        "self.metrics.total = 0",
        "self.steps += 1",
        "self.steps = self.steps + len(x)",
        "self.metrics.total += x.shape[0];self.metrics.total -= 1",
        "self.hits[len(x)] += 1",
        "with self.lock:; self.cache[len(self.cache)] = x; y = self.cache[0]",
        "with self.again, self.again:; self.stack.append(x)",
        "with self.changed:; self.stack.append(x); self.changed.notify_all()",
        "self.lock.acquire();try:; self.last = x + 1;finally:; self.lock.release()",
        "with self.lock:; self.scratch.copy_(x); y = self.scratch * 2",
        "with self.lock:; y = self.recurrent(x)",
        "self.metrics.note(len(x))",
        "with self.locked():; self.stack.append(x)",
        "self.lock.acquire(timeout=30);self.stack.append(x);self.lock.release()",
    ],
)
def test_it_runs_beside_a_call_in_flight_from_the_first_time(parked, body):
    model = model_with(body)
    with parked(model.layer, lambda: model(None)):
        assert [elsewhere(model, ONES) for _ in range(2)] == [ONES] * 2
    assert model(ONES) is ONES and ftsafe.takes_turns(model) == []


@pytest.mark.parametrize(
    "body",
    [
        "self.scale = 2",
        "self.stack = [];self.stack.append(x)",
        "self.total = [0];self.total[0] = x",
        "total = [0];self.total = total;total[0] = x",
        "self.scratch = torch.zeros(2)",
        "self.steps += 1;y = self.position()",
        "self.steps += 1;y = getattr(self, 'ste' + 'ps'[:len(x)])",
        "self.steps *= 2;self.scale *= 2",
        "self.scratch += 1",
        "self.head.in_features += 1",
        "self.hits[0] += 1;y = self.hits[0]",
        "with self.lock:; self.last = x + 1;y = self.last",
        "with self.lock:; self.last = x + 1;with self.other_lock:; y = self.last",
        "with self.lock:; pass;self.last = x + 1",
        "try:; with self.lock:;  raise KeyError;except KeyError:; self.last = x + 1",
        "with torch.no_grad():; self.last = x + 1",
        "with self.lock:; self.scratch.copy_(x); y = self.scratch[:1];y = y * 2",
        "with self.lock:; self.head.load_state_dict(nn.Linear(2, 2).state_dict());y = self.head(x)",
        "with self.lock:; self.options['scale'] = x;y = self.metrics.settings['scale']",
        "with self.slots:; self.stack.append(x)",
        "self.metrics.note(len(x));y = self.metrics.report()",
    ],
)
def test_it_waits_for_a_call_in_flight(parked, queued, body):
    model = model_with(body)
    with parked(model.layer, lambda: model(None)):
        writer = queued(lambda: model(ONES))
    assert writer.result(LIMIT) is ONES


def test_statistics_lose_no_update():
    model = model_with("self.steps += x();self.hits['all'] += 1")
    first_is_adding, go_on = threading.Event(), threading.Event()
    first = spawn(model, lambda: (first_is_adding.set(), go_on.wait(LIMIT), 1)[-1])
    assert first_is_adding.wait(LIMIT)
    second = spawn(model, lambda: 10)
    wait_until(lambda: second.done() or any(lock["waiters"] for lock in ftsafe.stats()["locks"].values()))
    go_on.set()
    first.result(LIMIT), second.result(LIMIT)
    with pytest.raises(ZeroDivisionError):
        model(lambda: 1 / 0)
    elsewhere(model, lambda: 100)
    assert (model.steps, model.hits["all"]) == (111, 3)


@pytest.mark.filterwarnings("ignore:.*had both begun")
def test_a_call_that_stored_an_equal_value_still_has_it_after_another_went_first():
    model = model_with(
        "scale, before, after = x;before();self.scale = scale;after();self.last = object();self.last;x = self.scale"
    )
    for equal_comes_last in (True, False):
        model(None), model(None)
        model.scale, has_stored, is_inside = 2.0, threading.Event(), threading.Event()

        def wait_for_the_other(has_stored=has_stored):
            has_stored.set()
            wait_until(lambda: models.queue)

        def hold_back(has_stored=has_stored, is_inside=is_inside, is_last=not equal_comes_last):
            is_inside.set()
            assert has_stored.wait(LIMIT)
            wait_until(lambda: models.queue or not is_last)

        other = spawn(model, (3.0, hold_back, int))
        assert is_inside.wait(LIMIT)
        assert model((2.0, int, wait_for_the_other if equal_comes_last else has_stored.set)) == 2.0
        assert other.result(LIMIT) == 3.0


@pytest.mark.parametrize(
    "guarded",
    [
        "with self.lock:; {}",
        "with self.changed:; {}",
        "with self.locked():; {}",
        "with self.slots:; {}",
        "assert self.lock.acquire(timeout=30);{};self.lock.release()",
        "self.again.acquire();try:; {};finally:; self.again.release()",
    ],
)
def test_double_checked_locking_builds_once_and_never_waits_for_itself(guarded):
    build = "self.cache or self.cache.update(table=object())"
    model = model_with(f"if not self.cache:; x.wait(30);{guarded.format(build)};x = self.cache['table']")
    meet = threading.Barrier(3)
    with warnings.catch_warnings(action="error"):
        assert len({each.result(LIMIT) for each in [spawn(model, meet) for _ in range(3)]}) == 1


def test_a_caller_that_holds_the_lock_which_the_writer_needs_is_not_stuck():
    model = model_with("self.last = x;x();with self.lock:; pass")
    has_written, has_lock = threading.Event(), threading.Event()
    writer = spawn(model, lambda: (has_written.set(), has_lock.wait(LIMIT)))
    assert has_written.wait(LIMIT)
    with model.lock:
        has_lock.set()
        assert model(None) is None
    writer.result(LIMIT)


def test_a_call_may_queue_a_write_ahead_of_the_work_that_it_waits_for():
    class Prefetching:
        def __init__(self):
            self.cache, self.pool = {}, ThreadPoolExecutor(1)

        def prefetch(self, key):
            self.cache[key] = key

        def get(self, key):
            self.pool.submit(self.prefetch, key + 1)
            return self.pool.submit(int, key).result(LIMIT)

    service = ftsafe.share(Prefetching())
    with service.pool, warnings.catch_warnings(action="error"):
        assert (service.get(1), service.cache) == (1, {2: 2})


def test_a_write_keeps_out_only_the_calls_that_can_reach_it(parked, queued):
    parent = model_with("self.last = x")
    stage, neighbour, holder = ftsafe.share(parent.head), model_with("pass"), model_with("self.parent.last")
    neighbour.head, holder.parent = parent.head, parent
    with parked(parent.layer, lambda: parent(ONES)):
        assert elsewhere(stage, ONES).shape == (2,) and elsewhere(neighbour, ONES) is ONES
        waiting = queued(lambda: holder(ONES))
    assert waiting.result(LIMIT) is ONES


def test_one_models_change_leaves_what_is_known_of_another():
    quiet, busy = model_with("y = self.head(x);y += 1"), model_with("self.last = x + 1")
    quiet(ONES), busy(ONES)
    with quiet.layer.register_forward_hook(lambda *_: seen.extend(call.parts for call in list(models.holders))):
        seen = []
        quiet(ONES)
        busy.train(), busy.eval(), busy.double(), busy.add_module("more", nn.ReLU()), busy(ONES)
        with ftsafe.exclusive(busy):
            ftsafe.share(busy, harmless=["last"])
        quiet(ONES)
    assert seen[0] is seen[1]


def test_calls_that_meet_go_on_although_the_last_one_wrote(monkeypatch):
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", "0.2")
    model = model_with("if not self.cache:; self.cache[0] = 1;x.wait(30)")
    model(threading.Barrier(1))
    meet = threading.Barrier(2)
    assert [each.result(LIMIT) for each in [spawn(model, meet), spawn(model, meet)]] == [meet] * 2


def test_a_deadlock_names_the_attribute_and_the_remedy(monkeypatch, parked):
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", "0.1")
    model = model_with("self.last = x")
    with (
        parked(model.layer, lambda: model(ONES)),
        pytest.warns(ftsafe.FtsafeWarning, match="keeps waiting"),
        pytest.raises(ftsafe.DeadlockError, match=r"Made stores last in forward\(\).*harmless=.*per_thread"),
    ):
        model(None)


class Beam:
    def __init__(self):
        self.tokens = []

    def grow(self, token):
        self.tokens.append(token)


class Searching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.best = nn.Identity(), Beam()

    def forward(self, steps, keeps=False):
        beam = self.best if keeps else Beam()
        for token in range(steps):
            beam.grow(token)
        return self.layer(len(beam.tokens))


def is_switched_off(function):
    return id(function.__code__) in watching.switched_off


def test_a_hot_site_is_switched_off_only_while_no_call_depends_on_it(parked, queued, monkeypatch):
    monkeypatch.setattr(call_sites, "QUICK_SECONDS", 1000)  # so that a busy machine changes nothing
    hot, other = ftsafe.share(Searching()), ftsafe.share(Searching())
    other(1)
    hot(50_000)
    assert is_switched_off(Beam.grow) and "runs a loop" in ftsafe.takes_turns(hot)[0]
    with parked(hot.layer, lambda: hot(5_000)):
        second = queued(lambda: hot(0))
        with parked(other.layer, lambda: other(1)):
            assert not is_switched_off(Beam.grow)
            writer = queued(lambda: other(1, keeps=True))
    assert (second.result(LIMIT), writer.result(LIMIT)) == (0, 1)


def test_a_hot_call_that_waits_for_other_threads_takes_no_turn(monkeypatch):
    monkeypatch.setattr(call_sites, "QUICK_SECONDS", 1000)

    class Meeting(Searching):
        def forward(self, barrier):
            return super().forward(1000), barrier.wait(LIMIT)

    model = ftsafe.share(Meeting())
    model(threading.Barrier(1))
    barrier = threading.Barrier(2)
    assert {each.result(LIMIT) for each in [spawn(model, barrier), spawn(model, barrier)]} == {(1000, 0), (1000, 1)}


def test_code_outside_calls_stops_paying_for_barriers(parked, queued):
    model, beam = ftsafe.share(Searching()), Beam()
    model(1)
    for token in range(5_000):
        beam.grow(token)
    assert is_switched_off(Beam.grow)
    with parked(model.layer, lambda: model(1)):
        for token in range(5_000):
            beam.grow(token)
        writer = queued(lambda: model(1, keeps=True))
    assert writer.result(LIMIT) == 1


def test_the_count_of_turns_outlasts_the_object():
    def total():
        return sum(each["count"] for model in ftsafe.stats()["models"] for each in model["turns"])

    class Service:
        def answer(self, text):
            self.last = text

    service, before = ftsafe.share(Service()), total()
    service.answer("a"), service.answer("b")
    del service
    assert total() == before + 2
