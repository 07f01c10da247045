"""A write is caught as it happens, however it is spelled, and a store that does not run costs nothing."""

import collections
import heapq
import sys
import threading
import types
import warnings

import numpy
import pytest
import torch
from torch import nn

import ftsafe
from ftsafe._models import barriers
from ftsafe._models.calls import models
from ftsafe._sync import head_starts
from support import LIMIT, NO_STALLS, elsewhere, run_program, spawn, wait_until

pytestmark = [pytest.mark.every_stack, NO_STALLS]
ONES = torch.ones(2)
WRITE_IN_C = "nn.functional.batch_norm(torch.rand(3, 2), self.total, torch.ones(2), training=True)"


class Memory:
    __slots__ = ("value",)

    def remember(self, value):
        self.value = value


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.layers = nn.Identity(), nn.ModuleList([nn.Linear(2, 2), nn.BatchNorm1d(2)]).eval()
        self.register_buffer("total", torch.zeros(2))
        self.memory, self.box, self.array = Memory(), types.SimpleNamespace(count=0), numpy.zeros(2)
        self.items, self.table, self.recent = [], {"rows": [[0]]}, collections.deque()
        self.numbers, self.local, self.done = iter(range(9)), threading.local(), threading.Event()
        self.size = 2


def fill(values, target):
    target.copy_(values)


def model_with(body):
    """`body` runs only for inputs that are not None."""
    namespace = {**globals(), "heapq": heapq}
    lines = "".join(f"   {line}\n" for line in body.split(";"))
    exec(f"class Made(Parts):\n def forward(self, x):\n  if x is not None:\n{lines}  return self.layer(x)", namespace)
    return ftsafe.share(namespace["Made"]().requires_grad_(False))


def turns_of(model):
    return [record for record in ftsafe.stats()["models"] if record["model"] == type(model).__name__][-1]["turns"]


@pytest.mark.parametrize(
    "body",
    [
        "self.kept = x",
        "self.size += 1",
        "del self.size",
        "total = self.total;total += x",
        "view = self.total[:1];view.add_(1)",
        "self.total.view(1, 2).data.mul_(2)",
        "self.total[0] = 1",
        "torch.mul(x, x, out=self.total)",
        "nn.functional.relu(self.total, inplace=True)",
        "nn.init.ones_(self.total)",
        "fill(x, self.total)",
        "for layer, y in zip(self.layers, x):; layer.gain = y",
        "[setattr(layer, 'gain', x) for layer in self.modules()]",
        "object.__setattr__(self, 'kept', x)",
        "self.__dict__['kept'] = x",
        "vars(self).update(kept=x)",
        "self.memory.remember(x)",
        "self.box.count = 1",
        "self.items.append(x)",
        "self.items.extend(*[[x]])",
        "heapq.heappush(self.items, 1)",
        "self.table['rows'][0][0] = 1",
        "self.table.setdefault('rows', []).append(x)",
        "rows = self.table.get('rows');rows += [x]",
        "self.recent.appendleft(x)",
        "part = self.array[1:];part[0] = 1",
        "numpy.add(self.array, 1, out=self.array)",
        "next(self.numbers)",
        "self.layers.append(nn.ReLU())",
        "self.layers.extend([nn.ReLU()])",
        "self.register_buffer('kept', x)",
        "self.layer.register_forward_hook(lambda *_: None).remove()",
        "self.layers.train()",
        "self.layers.double()",
        pytest.param(
            "".join(f"x.shape and self.table.get({n}, x).dim;" for n in range(300)) + "self.box.far = 1", id="far"
        ),
    ],
)
def test_a_write_on_a_new_path_waits_for_the_calls_in_flight(parked, queued, body):
    model = model_with(body)
    model(None), model(None)
    assert ftsafe.takes_turns(model) == []
    with parked(model.layer, lambda: model(None)):
        assert elsewhere(model, None) is None
        writer = queued(lambda: model(ONES))
    assert writer.result(LIMIT) is ONES
    assert set(ftsafe.takes_turns(model)) & set(turns_of(model)[0]["reasons"])


@pytest.mark.parametrize(
    "body",
    [
        "y = self.layers[0](x).mul_(2);y += self.total",
        "size = self.size;size += 1",
        "rows = list(self.items);rows.append(x)",
        "y = self.total.clone();y[0] = 1;fill(x, y)",
        "torch.add(self.total, x).add(self.total)",
        "numpy.append(self.array, 1)",
        "Memory().remember(x)",
        "self.local.kept = x;self.done.set()",
        "self.layers[:1].append(nn.MSELoss());self.layers.eval()",
        "next(self.parameters())",
    ],
)
def test_what_only_looks_like_a_write_runs_in_parallel(parked, body):
    model = model_with(body)
    model(ONES)
    with parked(model.layer, lambda: model(ONES)):
        assert elsewhere(model, ONES) is ONES
    assert ftsafe.takes_turns(model) == []


def test_a_write_in_c_is_found_by_the_first_call(parked, queued):
    model = model_with(WRITE_IN_C)
    with parked(model.layer, lambda: model(ONES)):
        second = queued(lambda: model(ONES))
    second.result(LIMIT)
    assert ftsafe.takes_turns(model) == ["Made.forward() changes total in code that cannot be watched"]


@pytest.mark.parametrize("action", ["always", "error"])
def test_a_write_in_c_that_comes_after_another_call_has_joined_warns_once(parked, action):
    model = model_with(f"self.layer(x);{WRITE_IN_C}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        with parked(model.layer, lambda: model(ONES)):
            assert elsewhere(model, ONES) is ONES
        assert model(ONES) is ONES
    (warning,) = caught
    assert "Made.forward() changes its object" in str(warning.message) and "Make one call" in str(warning.message)


def test_a_first_call_that_spins_until_another_has_run_does_not_hang(monkeypatch):
    monkeypatch.setattr(head_starts, "LONGEST", 0.05)
    began, answered = threading.Event(), threading.Event()

    class Spinning(nn.Module):
        def forward(self, spins):
            began.set()
            while spins and not answered.is_set():
                pass
            answered.set()
            return spins

    model = ftsafe.share(Spinning())
    first = spawn(lambda: model(True))
    try:
        assert began.wait(LIMIT)
        assert elsewhere(model, False) is False
    finally:
        answered.set()
    assert first.result(LIMIT) is True


def test_a_part_that_was_added_later_is_watched(parked, queued):
    class Storing(nn.Module):
        def forward(self, x):
            self.kept = x

    model = model_with("self.memory.remember(x)")
    other = model_with("self.layers[-1](x[None])")
    model(None), other(ONES)
    model.memory = Memory()
    other.layers.append(Storing())
    for each in (model, other):
        with parked(each.layer, lambda each=each: each(None)):
            writer = queued(lambda each=each: each(ONES))
        writer.result(LIMIT)


def test_setting_up_once_does_not_take_turns_for_good_but_a_relapse_does_for_long():
    model = model_with("if self.size != len(x):; self.size = len(x)")
    model(torch.ones(3))
    assert ftsafe.takes_turns(model) == ["Made stores size in forward()"]
    model(torch.ones(3))
    assert ftsafe.takes_turns(model) == []
    for _ in range(64):
        model(ONES)
    assert ftsafe.takes_turns(model)
    model(ONES)
    assert ftsafe.takes_turns(model) == []
    assert turns_of(model) == [{"call": "forward()", "count": 67, "reasons": ["Made stores size in forward()"]}]


def test_calls_that_all_come_to_a_store_go_on_one_at_a_time():
    model = model_with(
        "self.done.meet.wait(30);self.kept = x;self.done.inside.append(len(models.writers));x = self.kept"
    )
    model(None)
    model.done.meet, model.done.inside = threading.Barrier(3), []
    assert [call.result(LIMIT) for call in [spawn(model, number) for number in range(3)]] == [0, 1, 2]
    assert model.done.inside == [1, 1, 1]


def test_a_call_stops_before_it_reads_what_it_is_about_to_replace():
    model = model_with("self.done.meet.wait(30);size = self.size;self.done.pause();self.size = size + 1")
    model(None)
    model.done.meet, both_have_read = threading.Barrier(2), threading.Barrier(2)
    model.done.pause = lambda: models.writers or both_have_read.wait(LIMIT)
    with warnings.catch_warnings(action="ignore"):
        assert [call.result(LIMIT) for call in [spawn(model, number) for number in range(2)]] == [0, 1]
    assert model.size == 4


def test_a_call_that_waits_to_add_a_hook_lets_the_others_run_theirs(parked, queued):
    with ftsafe.patched(only=["torch.hooks_in_forward", "torch.hook_ids"]):
        model = model_with("self.layer.register_forward_hook(lambda *_: None).remove()")
        model.layer.register_forward_hook(lambda *_: None)
        model(None)
        with parked(model.layer, lambda: model(None)):
            writer = queued(lambda: model(ONES))
        assert writer.result(LIMIT) is ONES


def test_mixed_sizes_from_four_threads_get_their_own_tables():
    model = model_with(
        "for level in range(3):; if len(self.table.get(level, ())) != len(x):;  self.table[level] = torch.ones(len(x))"
        "; x = self.layer(x) + self.table[level]"
    )

    def serve(size):
        return all(model(torch.zeros(size)).tolist() == [3] * size for _ in range(200))

    model(ONES), model(ONES)
    assert all(call.result(LIMIT) for call in [spawn(serve, size) for size in (2, 2, 3, 4)])


@pytest.mark.filterwarnings("ignore:Made keeps items")
def test_a_store_under_the_programs_own_mutex_does_not_wait_for_those_behind_it():
    model = model_with("self.done.meet.wait(30);with self.mutex:; self.items.append(x)")
    model.mutex, model.done.meet = threading.Lock(), threading.Barrier(2)
    model(None)
    assert [call.result(LIMIT) for call in [spawn(model, number) for number in range(2)]] == [0, 1]
    assert sorted(model.items) == [0, 1]


def test_a_write_by_work_that_the_call_handed_off_counts(parked, queued):
    model = model_with("worker = threading.Thread(target=self.memory.remember, args=[x]);worker.start();worker.join()")
    model(None)
    with parked(model.layer, lambda: model(None)):
        writer = queued(lambda: model(ONES))
    assert writer.result(LIMIT) is model.memory.value


def test_a_read_only_call_meets_no_barrier_once_its_kind_has_been_seen(monkeypatch):
    model = model_with("y = {};y[0] = x * 2;y[0] += 1;self.layers[:1];if x.dim() > 1:; self.kept = x")
    model(ONES), model(ONES)
    met = []
    monkeypatch.setattr(barriers, "_calls", lambda: met.append(sys._getframe(2).f_code.co_qualname) or [])
    model(ONES)
    assert met == []


def test_without_monitoring_a_possible_store_takes_turns(parked, queued, monkeypatch):
    monkeypatch.setattr(barriers, "are_available", lambda: False)
    model = model_with("self.memory.remember(x)")
    model(None), model(None)
    assert ftsafe.takes_turns(model) == ["Memory stores value in remember()"]
    with parked(model.layer, lambda: model(None)):
        second = queued(lambda: model(None))
    assert second.result(LIMIT) is None


def test_compiled_code_cannot_be_watched_so_a_possible_store_takes_turns():
    storing, reading = (type(model_with(body))() for body in ("if x.dim() > 1:; self.kept = x", "x = x * 2"))
    for model, reasons in [(storing, ["Made stores kept in forward()"]), (reading, [])]:
        model.layer = nn.ReLU()
        compiled = ftsafe.share(torch.compile(model, fullgraph=True, backend="eager"))
        assert all(torch.equal(compiled(ONES), model(ONES)) for _ in range(4))
        assert ftsafe.takes_turns(compiled) == reasons
    torch._dynamo.reset()


def test_a_function_that_walks_its_own_locals_is_left_in_peace():
    model = model_with("a = 1;for name, value in locals().items():; self.table[name] = None")
    assert model(ONES) is ONES and "a" in model.table
    wait_until(lambda: not models.holders)


def test_a_tracer_and_another_monitoring_tool_see_the_same_lines_and_exit_is_quiet():
    program = """
        import sys, torch, ftsafe
        sys.unraisablehook = lambda error: print(error.exc_value)

        class Counter:
            def step(self, x):
                self.last = x
                return self.last

            def __del__(self):
                self.step(0)

        def lines_of(counter):
            lines, tool = [], sys.monitoring
            def trace(frame, event, _):
                if frame.f_code is code:
                    lines.append((event, frame.f_lineno))
                    return trace
            tool.register_callback(1, tool.events.LINE, lambda code, line: lines.append(line))
            tool.set_local_events(1, code, tool.events.LINE)
            sys.settrace(trace)
            counter.step(1), counter.step(2)
            sys.settrace(None)
            return lines

        sys.monitoring.use_tool_id(1, "coverage")
        code, counter = Counter.step.__code__, Counter()
        want = lines_of(counter)
        print(lines_of(ftsafe.share(counter)) == want, ftsafe.takes_turns(counter))
    """
    assert run_program(program) == "True ['Counter stores last in step()']"
