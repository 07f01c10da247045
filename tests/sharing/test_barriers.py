"""A write is caught as it happens, however it is spelled, and a store that does not run costs nothing."""

import collections
import contextvars
import functools
import heapq
import struct
import sys
import threading
import types
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn

import ftsafe
from ftsafe._models import barriers, call_sites, watching
from ftsafe._models.calls import models
from support import LIMIT, NO_STALLS, elsewhere, run_program, spawn, wait_until

pytestmark = [pytest.mark.every_stack, NO_STALLS]
ONES = torch.ones(2)
WRITE_IN_C = "functools.reduce(torch.Tensor.add_, [self.total, x])"


class Memory:
    __slots__ = ("value",)

    def remember(self, value):
        self.value = value


class Parts(nn.Module):
    rows = property(lambda self: self.table["rows"])

    def __init__(self):
        super().__init__()
        self.layer, self.layers = nn.Identity(), nn.ModuleList([nn.Linear(2, 2), nn.BatchNorm1d(2)]).eval()
        self.register_buffer("total", torch.zeros(2))
        self.memory, self.box, self.array = Memory(), types.SimpleNamespace(count=0), numpy.zeros(2)
        self.items, self.table, self.recent = [], {"rows": [[0]]}, collections.deque()
        self.numbers, self.local, self.done = iter(range(9)), threading.local(), threading.Event()
        self.size, self.records = 2, {number: Memory() for number in range(3000)}
        self.bytes, self.kind, self.weakly = bytearray(1), type("Held", (), {}), weakref.ref(self)
        self.generator, enclosed = numpy.random.RandomState(0), {}
        self.enclose = lambda value: enclosed.update(value=value)
        (released := memoryview(b"")).release()
        self.odd = [released, eval("type('Homeless', (), {})()", {})]


def fill(values, target):
    target.copy_(values)


def model_with(body):
    """`body` runs only for inputs that are not None."""
    namespace = {**globals(), "heapq": heapq, "functools": functools, "struct": struct}
    lines = "".join(f"   {line}\n" for line in body.split(";"))
    head = "class Made(Parts):\n registry = {}\n def forward(self, x):\n  if x is not None:\n"
    exec(f"{head}{lines}  return self.layer(x)", namespace)
    return ftsafe.share(namespace["Made"]().requires_grad_(False))


def turns_of(model):
    return [record for record in ftsafe.stats()["models"] if record["model"] == type(model).__name__][-1]["turns"]


@pytest.mark.parametrize(
    "body",
    [
        "self.kept = x",
        "self.size += 1;x = x if self.size else None",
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
        "nn.functional.batch_norm(torch.rand(3, 2), self.total, torch.ones(2), training=True)",
        "self.total.chunk(2)[0].fill_(1)",
        "self.total.to('cpu').contiguous()[0] = 1",
        "next(self.parameters()).zero_()",
        "self.state_dict()['total'].add_(1)",
        "self.load_state_dict({'total': x}, strict=False)",
        "nn.utils.vector_to_parameters(torch.ones(10), self.parameters())",
        "torch._foreach_add_([torch.ones(2), self.total], 1)",
        "torch.ops.aten.add_.Tensor(self.total, x)",
        "torch.ops.aten.add.out(x, x, out=self.total)",
        "torch.max(x[None], 0, out=(self.total, torch.zeros(2).long()))",
        "options = {'out': self.total};torch.add(x, x, **options)",
        "functools.partial(torch.add, out=self.total)(x, x)",
        "functools.partial(self.items.append, x)()",
        "for step in (len, self.items.append):; step('a')",
        "(torch.zeros(2) if x is None else self.total).fill_(1)",
        "numpy.multiply([1.0, 1.0], 2, self.array)",
        "numpy.dot(numpy.eye(2), numpy.ones(2), self.array)",
        "numpy.add.at(self.array, [0], 1)",
        "numpy.copyto(self.array[::-1], 1)",
        "self.array.flat[0] = 1",
        "self.total.numpy()[0] = 1",
        "self.total.numpy().fill(1)",
        "torch.from_numpy(self.array).fill_(1)",
        "type(self).kept = x",
        "self.__class__.registry[0] = x",
        "self.rows[0] = x",
        "self.records[len(x) * 1000].remember(x)",
        "record = self.records[2999];record.value = x",
        "self.records[len(x) + 1].value = x",
        "self.box.__init__(count=3)",
        "for step in (len, self.items.append):; self.local.step = step; self.local.step('a')",
        "self.total = self.total[1:]",
        "numpy.ones(2).clip(0, 9, self.array)",
        "struct.pack_into('b', self.bytes, 0, 1)",
        "self.kind.count = 1",
        "self.enclose(x)",
        "self.weakly().items.append(x)",
        "self.generator.seed(1)",
        "self.layers[0].requires_grad_()",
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
        "self.layers[1](x.expand(2, 2))",
        "numpy.add(self.array, self.array, numpy.zeros(2))",
        "rows = [[0], [1]];rows[len(x) - 1][0] = 1",
        "self.records[0].__class__().remember(x)",
        "self.total.new_zeros(3)[0] = 1;self.total.detach().clone()[0] = 1",
        "rows = [{'of': self.items}, {}];rows[len(x) - 1]['score'] = 1",
        "self.requires_grad_(False);self.layers[0].bias.requires_grad = False",
        "y = x.clone().requires_grad_();self.layers[0](y).sum().backward()",
    ],
)
def test_what_only_looks_like_a_write_runs_in_parallel(parked, body):
    model = model_with(body)
    model(ONES)
    with parked(model.layer, lambda: model(ONES)):
        assert elsewhere(model, ONES) is ONES
    assert ftsafe.takes_turns(model) == []


def test_a_write_in_c_is_found_afterwards_and_later_calls_take_turns(parked, queued):
    model = model_with(WRITE_IN_C)
    model(ONES)
    with parked(model.layer, lambda: model(ONES)):
        second = queued(lambda: model(ONES))
    second.result(LIMIT)
    assert ftsafe.takes_turns(model) == ["Made.forward() changes total in code that cannot be watched"]


@pytest.mark.parametrize("action", ["always", "error"])
def test_a_write_in_c_beside_another_call_warns_once(parked, action):
    model = model_with(f"self.layer(x);{WRITE_IN_C}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        with parked(model.layer, lambda: model(ONES)):
            assert model(ONES) is ONES
        assert model(ONES) is ONES
    (warning,) = caught
    assert "Made.forward() changes total" in str(warning.message) and "Make one call" in str(warning.message)


class Storing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        fill(x[0], self.total)


@pytest.mark.parametrize(
    ("body", "add"),
    [
        ("self.memory.remember(x)", "model.memory = Memory()"),
        ("self.box.inner.remember(x)", "model.box.inner = Memory()"),
        ("self.table['new'].remember(x)", "model.table['new'] = Memory()"),
        ("self.records[3000].remember(x)", "model.records[3000] = Memory()"),
        ("record = self.records[7]; record.value = x", "model.records[7] = Memory()"),
        ("self.layers[-1](x[None])", "model.layers.append(Storing())"),
        ("self.layers[0](x[None])", "model.layers.insert(0, Storing())"),
        ("[weight.data.fill_(1) for weight in self.parameters()]", "model.layers[0].bias.data = torch.ones(2)"),
        ("y = self.lazy; y.fill_(1)", "vars(model)['lazy'] = torch.ones(2)"),
        ("fill(x, self.total[:])", "model.double()"),
        ("self.layers[0].bias.data.add_(1)", "model.layers[0].bias.data = torch.ones(2)"),
    ],
)
def test_a_part_that_was_added_later_is_watched(parked, queued, body, add):
    model = model_with(f"if x is ONES:; {body};else:; fill(x, x.clone())")
    model(None), model(torch.ones(2))
    exec(add, {**globals(), "model": model})
    with parked(model.layer, lambda: model(None)):
        writer = queued(lambda: model(ONES))
    writer.result(LIMIT)


@pytest.mark.parametrize(
    "body", ["self.layers[0](x).sum().backward()", "self.zero_grad()", "self.layers[0].bias.grad.add_(x)"]
)
def test_a_change_of_gradients_is_a_write(parked, queued, body):
    model = model_with(body).requires_grad_()
    model.layers[0].bias.grad = torch.zeros(2)
    with parked(model.layer, lambda: model(None)):
        writer = queued(lambda: model(ONES))
    assert writer.result(LIMIT) is ONES


class Reading:
    def apply_to(self, box):
        return box.count


class Writing:
    def apply_to(self, box):
        box.count += 1 + box.count


class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(context, values, target):
        return target.copy_(values) + 0


@pytest.mark.parametrize("body", ["x.apply_to(self.box)", "x == 1 and Overwriting.apply(ONES, self.total)"])
def test_a_method_that_has_only_run_outside_calls_is_watched_behind_a_site_that_was_switched_off(parked, queued, body):
    model_with("pass")(None)
    Writing().apply_to(types.SimpleNamespace(count=0)), Overwriting.apply(ONES, torch.zeros(2))
    model = model_with(body)
    model(Reading())
    with parked(model.layer, lambda: model(None)):
        writer = queued(lambda: model(Writing() if "apply_to" in body else 1))
    assert writer.result(LIMIT)


def test_a_helper_that_has_only_run_outside_calls_is_watched_when_a_call_comes_to_it(parked, queued):
    def put(table):
        table["late"] = object()

    model = model_with("x(self.table)")
    model(None), put({})
    with parked(model.layer, lambda: model(None)):
        writer = queued(lambda: model(put))
    assert writer.result(LIMIT) is put


def test_after_a_write_calls_start_alone_until_one_has_ended_without_writing(parked, queued):
    model = model_with("if self.size != len(x):; self.size = len(x)")
    for size in (3, 2):
        model(torch.ones(size))
        assert ftsafe.takes_turns(model) == ["Made stores size in forward()"]
        with parked(model.layer, lambda: model(None)):
            second = queued(lambda: model(None))
        assert second.result(LIMIT) is None and ftsafe.takes_turns(model) == []
    assert turns_of(model) == [{"call": "forward()", "count": 4, "reasons": ["Made stores size in forward()"]}]


def test_a_call_that_writes_much_keeps_the_same_calls_out_each_time_and_stops_when_it_is_done(parked, queued):
    norms = [nn.BatchNorm1d(2) for _ in range(8)]
    model, last, batch = ftsafe.share(nn.Sequential(*norms, nn.Identity())), ftsafe.share(norms[-1]), torch.rand(3, 2)
    neighbour = ftsafe.share(nn.Sequential(nn.Identity()))
    neighbour.register_buffer("view", last.running_var[:1])
    for _ in range(3):
        with parked(model[-1], lambda: model(batch)):
            waiting = queued(lambda: neighbour(batch))
        waiting.result(LIMIT)
    model.eval()(batch)
    assert ftsafe.takes_turns(model) == [] and last.num_batches_tracked == 3


def test_calls_that_all_come_to_a_store_go_on_one_at_a_time():
    model = model_with(
        "self.done.meet.wait(30);self.kept = x;self.done.inside.append(len(models.writers));x = self.kept"
    )
    model(None)
    model.done.meet, model.done.inside = threading.Barrier(3), []
    with pytest.warns(ftsafe.FtsafeWarning, match=r"both begun when they came to a write \(Made stores kept") as said:
        calls = [spawn(contextvars.copy_context().run, model, number) for number in range(3)]
        assert [call.result(LIMIT) for call in calls] == [0, 1, 2]
    assert len(said) == 1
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
    model = model_with("y = {};y[0] = x * 2;z = x * 2;z += 1;self.layers[:1];if x.dim() > 1:; self.kept = x")
    model(ONES), model(ONES)
    met = []
    for module in (barriers, call_sites):
        monkeypatch.setattr(module, "watched_call", lambda: met.append(sys._getframe(2).f_code.co_qualname))
    model(ONES)
    assert met == []


def test_without_monitoring_a_possible_store_takes_turns(parked, queued, monkeypatch):
    monkeypatch.setattr(watching, "is_available", lambda: False)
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
