"""Modules that nobody gave to `share`, and their own methods."""

import copy
import gc
import inspect
import pickle
import queue
import sys
import threading
import warnings
import weakref
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ftsafe
from ftsafe._models.calls import Call, models, running_methods
from support import LIMIT, NO_STALLS, elsewhere, run_program, spawn, wait_until

pytestmark = [pytest.mark.every_stack, NO_STALLS, pytest.mark.usefixtures("covered")]
TWO, THREE = torch.tensor(2.0), torch.tensor(3.0)


def helper(model, x):
    model.kept = x
    return model.layer(x) + model.kept


class Stateful(nn.Module):
    through_a_helper = helper

    def __init__(self):
        super().__init__()
        self.layer = nn.Identity()

    def forward(self, x):
        self.kept = x
        return self.layer(x) + self.kept

    @torch.no_grad()
    def decorated(self, x):
        self.kept = x
        return self.layer(x) + self.kept

    def by_a_computed_name(self, x, name="layer"):
        self.kept = getattr(self, name)(x)
        return getattr(self, name)(x) + self.kept

    def stream(self, x):
        self.kept = x
        yield self.layer(x)
        yield self.kept

    def fails(self, x):
        self.kept = self.layer(x)
        raise KeyError(self.kept)


WAYS = {
    "call": lambda model, x: model(x),
    "forward by name": lambda model, x: model.forward(x),
    "decorated": lambda model, x: model.decorated(x),
    "borrowed function": lambda model, x: model.through_a_helper(x),
    "that function by itself": helper,
    "computed name": lambda model, x: model.by_a_computed_name(x),
    "generator": lambda model, x: sum(model.stream(x)),
}


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_state_that_lasts_for_a_call_is_its_own(way, is_warm, parked, queued):
    model, call = Stateful(), WAYS[way]
    if is_warm:
        call(model, TWO)
    with parked(model.layer, lambda: call(model, TWO)) as first:
        second = queued(lambda: call(model, THREE))
    assert (first.result(), second.result(LIMIT)) == (4, 6)


def test_a_call_that_was_in_flight_unwatched_keeps_the_second_out():
    program = """
        import ftsafe.auto, threading, torch
        from ftsafe._models.calls import models

        class Stateful(torch.nn.Module):
            def forward(self, x, meanwhile=lambda: None):
                self.kept = x
                meanwhile()
                return self.kept

        def second_request():
            thread.start()
            while thread.is_alive() and not models.queue:
                thread.join(0.001)

        model, got = Stateful(), []
        thread = threading.Thread(target=lambda: got.append(model(2)))
        got.append(model(1, second_request))
        thread.join()
        print(sorted(got))
    """
    assert run_program(program) == "[1, 2]"


def test_a_method_that_makes_its_runner_is_a_call_from_its_first_start():
    class Runner:
        def __init__(self, layer, scale):
            self.layer, self.scale = layer, scale

        def __call__(self, x):
            return self.layer(x) * self.scale

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.runner, self.on_cancel = nn.Identity(), None, None

        def predict(self, scale, pause):
            self.runner = Runner(self.layer, scale)
            pause()
            return self.runner(TWO)

        def cancel(self):
            self.on_cancel and self.on_cancel()
            self.on_cancel = None

    model, others = Wrapper(), []

    def let_another_try():
        elsewhere(model.cancel)  # it stores a callback and calls it too, but must not wait
        others.append(spawn(model.predict, 3, lambda: None))
        wait_until(lambda: models.queue or others[0].done())

    assert (model.predict(5, let_another_try), others[0].result(LIMIT)) == (10, 6)


class Features(nn.Module):
    """It finds the table before it stores in it, and then replaces the table, as timm's feature hooks do."""

    def __init__(self):
        super().__init__()
        self.layer, self.outputs = nn.Identity(), {"cpu": OrderedDict()}

    def forward(self, x):
        x = self.layer(x)
        self.outputs["cpu"]["out"] = x
        found, self.outputs["cpu"] = self.outputs["cpu"], OrderedDict()
        return found["out"]


@pytest.mark.parametrize("is_shared", [False, True])
def test_first_calls_that_look_as_if_they_write_begin_one_at_a_time(is_shared):
    model, has_arrived = ftsafe.share(Features()) if is_shared else Features(), []

    def work_until_the_second_waits(*_):
        has_arrived.append(True)
        while len(has_arrived) == 1 and not models.queue:
            pass

    model.layer.register_forward_pre_hook(work_until_the_second_waits)
    first = spawn(model, 1)
    wait_until(lambda: has_arrived)
    second = spawn(model, 2)
    assert (first.result(LIMIT), second.result(LIMIT)) == (1, 2)


class Harmless(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.lock, self.calls, self.guarded, self.table = nn.Linear(2, 2), threading.Lock(), 0, 0, [1]

    def forward(self, barrier):
        self.calls += 1
        with self.lock:
            self.guarded = self.guarded + 1
        if self.table is None:
            self.table = [1]
        barrier.wait(LIMIT)
        return self.layer(torch.ones(2) * self.table[0])

    def two_layers(self, barrier):
        return self(barrier) + self.layer(torch.ones(2))


@pytest.mark.parametrize("method", ["__call__", "two_layers"])
def test_calls_that_need_no_turn_meet_inside_the_model(method):
    model, barrier = Harmless(), threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(getattr(model, method), [barrier] * 9))
    assert model.calls == model.guarded == 9 and all(torch.equal(each, results[0]) for each in results)


def test_hogwild_threads_train_together():
    model, barrier = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1)), threading.Barrier(2)
    model[1].register_forward_hook(lambda *_: (barrier.wait(LIMIT), None)[1])

    def train():
        for _ in range(3):
            model.train().to("cpu").float().requires_grad_()
            model(torch.ones(2)).backward()

    for future in [spawn(train), spawn(train)]:
        future.result(LIMIT)
    assert model[2].bias.grad == 6


def test_one_threads_module_is_not_watched_and_a_second_thread_shares_it():
    model, watched = nn.Sequential(nn.Identity()), []
    model[0].register_forward_hook(lambda *_: watched.append([type(each) is Call for each in models.holders]))
    model(1), model(1), elsewhere(model, 1), model(1)
    assert watched == [[False], [False], [True], [True]]


def test_a_layer_that_two_models_have_is_shared(parked, queued):
    layer = Stateful()
    one, other = nn.Sequential(layer), nn.Sequential(layer)
    one(TWO)
    with parked(layer.layer, lambda: one(TWO)) as first:
        second = queued(lambda: other(THREE))
    assert (first.result(), second.result(LIMIT)) == (4, 6)


class Server(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.inbox, self.outbox = nn.Linear(2, 2), queue.Queue(), queue.Queue()
        self.lock, self.last, self.served, self.is_running = threading.Lock(), None, 0, True

    def forward(self, x):
        return self.layer(x)

    def serve(self):
        while (x := self.inbox.get()) is not None:
            self.last = y = self(x)
            self.served += 1
            self.outbox.put(y)
        return "done"

    def serve_under_a_lock(self):
        for x in iter(self.inbox.get, None):
            with self.lock:
                self.outbox.put(self.layer(x))

    def ask(self):
        self.inbox.put(torch.ones(2))
        return self.outbox.get(timeout=LIMIT)

    def describe(self):
        return self.layer.in_features, len(list(self.parameters()))

    def stop(self):
        self.is_running = False
        self.inbox.put(None)


def test_endless_methods_keep_nobody_else_out():
    model = Server()
    loops = [spawn(model.serve), spawn(model.serve)]
    answers = [model.ask() for _ in range(8)]
    assert torch.equal(model(torch.ones(2)), answers[-1]) and model.describe() == (2, 2) and model.served == 8
    model.stop(), model.stop()
    assert [loop.result(LIMIT) for loop in loops] == ["done", "done"]


def test_a_change_of_mode_lands_in_an_endless_method_and_new_weights_do_not(monkeypatch):
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", "0.1")
    monkeypatch.setattr("ftsafe._models.changes.TIMEOUT", 0.5)
    model = Server()
    loop, before = spawn(model.serve), model.ask()
    with warnings.catch_warnings(action="ignore"):
        assert not model.eval().layer.training
    with pytest.raises(TimeoutError, match=r"Server.load_state_dict\(\) waited 0.5 s"), pytest.warns(match="idle"):
        model.load_state_dict(Server().state_dict())
    assert torch.equal(model.ask(), before)
    model.stop(), loop.result(LIMIT)


def test_a_loop_that_runs_its_layers_under_a_lock_is_reloaded_under_that_lock():
    model, new = Server(), Server()
    loop = spawn(model.serve_under_a_lock)
    model.ask()
    with model.lock:
        model.load_state_dict(new.state_dict())
    assert torch.equal(model.ask(), new(torch.ones(2)))
    model.stop(), loop.result(LIMIT)


class Batcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.stage = nn.Linear(2, 2), Stateful()
        self.ready, self.pending, self.count, self.is_running = threading.Condition(), [], 0, False

    def forward(self, x):
        self.count += 1
        with self.ready:
            self.pending.append((self.count, x, answer := Future()))
            self.ready.notify()
        return answer.result(LIMIT)

    def serve(self):
        self.eval()
        self.is_running = True
        while self.is_running:
            with self.ready:
                self.ready.wait_for(lambda: self.pending or not self.is_running)
                batch, self.pending = self.pending, []
            for number, x, answer in batch:
                answer.set_result((number, self.layer(x)))

    def stop(self):
        with self.ready:
            self.is_running = False
            self.ready.notify()


def test_a_module_that_is_its_own_batcher_serves():
    model = Batcher()
    loop = spawn(model.serve)
    with ThreadPoolExecutor(3) as pool:
        assert sorted(number for number, _ in pool.map(model, [torch.ones(2)] * 9)) == list(range(1, 10))
    model.stop(), loop.result(LIMIT)


class Pipelined(nn.Module):
    """A thread that was there before runs its stage."""

    def __init__(self, stage):
        super().__init__()
        self.stage, self.jobs = stage, queue.Queue()
        self.worker = spawn(lambda: [done.put(stage(x)) for x, done in iter(self.jobs.get, None)])

    def forward(self, x, meanwhile=int):
        meanwhile()
        self.jobs.put((x, done := queue.Queue()))
        return done.get(timeout=LIMIT)


def test_a_call_waits_for_a_worker_that_writes_to_one_of_its_layers():
    model = Pipelined(Stateful())
    assert [model(TWO), model(THREE), elsewhere(model, TWO)] == [4, 6, 4]
    model.jobs.put(None), model.worker.result(LIMIT)


def test_such_a_worker_does_not_queue_behind_a_change_that_waits_for_the_call(monkeypatch):
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", "1000")
    model, changes = Pipelined(nn.Linear(2, 2)), []
    y = model(torch.ones(2), lambda: (changes.append(spawn(model.double)), wait_until(lambda: models.queue)))
    assert y.dtype is torch.float32 and changes[0].result(LIMIT).stage.weight.dtype is torch.float64
    model.jobs.put(None), model.worker.result(LIMIT)


def test_a_layer_that_a_waiting_call_is_in_the_middle_of_is_not_given_to_another(parked, queued):
    class Reader(Stateful):
        def forward(self, x, keep=False):
            if keep:
                self.kept = x
            return self.kept + self.layer(x) + self.kept

    (inner := Reader()).kept = TWO
    elsewhere(model := nn.Sequential(inner), TWO)
    with parked(inner.layer, lambda: model(TWO)) as first:
        second = queued(lambda: inner(THREE, keep=True))
    assert (first.result(), second.result(LIMIT)) == (6, 9)


def test_loops_that_read_each_others_state_still_take_turns(parked, queued):
    class Decoder(Stateful):
        lock = threading.RLock()

        def decode(self, x):
            self.kept, steps = x, 0
            while steps < 2:
                with self.lock:
                    x, steps = self.layer(x + self.kept), steps + 1
            return x

    model = Decoder()
    with parked(model.layer, lambda: model.decode(TWO)) as first:
        second = queued(lambda: model.decode(THREE))
    assert (first.result(), second.result(LIMIT)) == (6, 9)


def test_a_modules_own_eq_is_never_called():
    class Head(nn.Sequential):
        __hash__ = nn.Sequential.__hash__

        def __eq__(self, other):
            raise AssertionError

    body = nn.Identity()
    first, second = Head(body), Head(body)
    assert (first(1), second(2)) == (1, 2)


def test_a_method_that_raises_or_is_dropped_leaves_nothing_behind():
    model = Stateful()
    with pytest.raises(KeyError):
        model.fails(TWO)
    next(steps := model.stream(TWO))
    assert models.holders
    del steps
    assert not models.holders and not running_methods


def test_a_method_that_a_debugger_runs_leaves_nothing_behind():
    class Outer(Stateful):
        def forward(self, x):
            return self.inner(x)

        def inner(self, x):
            return self.layer(x)

    model, got = Outer(), []
    model(TWO)
    sys.setprofile(lambda *_: got or got.append(model.inner(TWO)))
    sys.setprofile(None)
    assert got == [2] and not models.holders and not running_methods


def test_methods_stay_the_functions_that_their_class_defined():
    class Looks(nn.Module):
        def at_its_caller(self):
            return inspect.currentframe().f_back.f_code.co_name, self.layer(1)

    model = Looks()
    model.layer = nn.Identity()
    assert model.at_its_caller() == ("test_methods_stay_the_functions_that_their_class_defined", 1)
    assert not hasattr(Looks.at_its_caller, "__wrapped__")


def test_a_module_that_threads_have_shared_is_copied_pickled_and_freed_as_on_stock():
    model = Stateful()
    model(TWO), elsewhere(model, TWO), model.decorated(TWO)
    assert set(vars(model)) == {*vars(Stateful()), "kept"}
    assert copy.deepcopy(model)(THREE) == pickle.loads(pickle.dumps(model))(THREE) == 6
    gone = weakref.ref(model)
    gc.disable()
    try:
        del model
        wait_until(lambda: gone() is None)
    finally:
        gc.enable()


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)

    def features(self, x):
        return self.first(x).relu()

    def forward(self, x):
        return self.second(self.features(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("is_shared", [False, True])
def test_tracers_and_compilers_see_the_stock_module(is_shared):
    model, x = Plain(), torch.ones(2)
    want = elsewhere(model, x) if is_shared else model(x)
    made = [
        torch.compile(model, backend="eager", fullgraph=True),
        torch.compile(lambda x: model.eval().second(model.features(x)), backend="eager"),
        torch.fx.symbolic_trace(model),
        torch.export.export(model, (x,)).module(),
        nn.DataParallel(model) if not torch.cuda.is_available() else model,
        *([torch.jit.script(model), torch.jit.trace(model, x)] if sys.version_info < (3, 14) else []),
    ]
    assert all(torch.equal(each(x), want) for each in made)
    model.compile(backend="eager")
    assert torch.equal(model(x), want)


def test_a_forked_worker_calls_a_module_that_another_thread_is_in(parked):
    model = Stateful()
    with parked(model.layer, lambda: model(TWO)):
        loader = torch.utils.data.DataLoader(
            [THREE], None, num_workers=1, collate_fn=model, multiprocessing_context="fork"
        )
        assert list(loader) == [6]
