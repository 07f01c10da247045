"""`ftsafe.share` protects any object, and leaves it what it was."""

import asyncio
import copy
import dataclasses
import gc
import inspect
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ftsafe
from ftsafe._models.calls import models
from support import LIMIT, NO_STALLS, elsewhere, spawn, wait_until

pytestmark = [pytest.mark.every_stack, NO_STALLS]
ONES = torch.ones(2)


class Predictor:
    def __init__(self):
        self.layer, self.cache, self.seen = nn.Identity(), {}, 0

    def read(self, x, scale=2):
        """Doubles."""
        return self.layer(x) * scale

    def predict(self, x):
        self.batch = x
        return self.layer(x) and self.batch

    def cached(self, x):
        self.cache[x] = x
        return self.layer(x)

    def count(self):
        self.seen += 1
        return self.seen

    def recall(self):
        return self.batch

    def stream(self, x):
        self.batch = x
        for _ in range(2):
            yield self.batch

    def stream_indirectly(self, x):
        return self._steps(x)

    def _steps(self, x):
        self.batch = x
        yield from (self.batch for _ in range(2))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x: torch.Tensor, shift: float = 1.0) -> torch.Tensor:
        return self.layer(x) + shift


def test_readers_run_together_from_the_first_call_and_writers_take_turns(parked, queued):
    predictor = ftsafe.share(Predictor())
    with parked(predictor.layer, lambda: predictor.read(1)):
        assert elsewhere(predictor.read, 2) == 4
    with parked(predictor.layer, lambda: predictor.predict(1)) as first:
        waiting = [queued(lambda: predictor.predict(2)), queued(lambda: predictor.read(3))]
    assert [call.result(LIMIT) for call in (first, *waiting)] == [1, 2, 6]
    assert ftsafe.takes_turns(predictor) == ["Predictor stores batch in predict()"]


def test_other_instances_copies_and_subclasses_are_not_held_up(parked):
    class Sub(Predictor):
        def predict(self, x):
            return super().predict(x) + 1

    predictor = ftsafe.share(Predictor())
    for other, want in [(Predictor(), 2), (copy.deepcopy(predictor), 2), (Sub(), 3)]:
        with parked(other.layer, lambda other=other: other.predict(1)):
            assert elsewhere(other.predict, 2) == want and not models.holders


@pytest.mark.parametrize("kind", [Predictor, Network])
def test_the_type_the_pickle_and_the_signatures_stay(kind):
    thing = kind()
    pickled, signatures = pickle.dumps(thing), [inspect.signature(each) for each in (Predictor.read, Network.forward)]
    assert ftsafe.share(thing) is ftsafe.share(thing) is thing and type(thing) is kind
    assert pickle.dumps(thing) == pickled
    assert [inspect.signature(each) for each in (Predictor.read, Network.forward)] == signatures
    assert Predictor.read.__doc__ == "Doubles." and inspect.isgeneratorfunction(Predictor.stream)
    assert pickle.loads(pickle.dumps(Predictor().read))(2) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_shared_module_compiles_traces_and_trains():
    model = Network()
    want, keys = model(ONES), list(model.state_dict())
    ftsafe.share(model)(ONES).sum().backward()
    traced = [torch.compile(model, fullgraph=True, backend="eager"), torch.fx.symbolic_trace(model)]
    traced += [torch.export.export(model, (ONES,), strict=strict).module() for strict in (False, True)]
    traced += [torch.jit.script(model), torch.jit.trace(model, ONES)] if hasattr(torch.jit, "script") else []
    assert all(torch.equal(each(ONES), want) for each in traced)
    assert list(model.state_dict()) == keys and torch.equal(model.layer.bias.grad, ONES)
    torch._dynamo.reset()


def test_a_shared_object_is_freed():
    predictor = ftsafe.share(Predictor())
    predictor.predict(1), list(predictor.stream(1))
    gone = weakref.ref(predictor)
    gc.disable()
    try:
        del predictor
        assert gone() is None
    finally:
        gc.enable()


def test_slots_and_frozen_classes_can_be_shared():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Log:
        lines: list

        def write(self, line):
            self.lines.append(line)

    log = ftsafe.share(Log([]))
    log.write("a")
    assert log == Log(["a"]) and ftsafe.takes_turns(log) == ["Log stores lines in write()"]


def test_harmless_attributes_take_no_turn_even_as_a_part_of_another_object(parked):
    class Service:
        def __init__(self, predictor):
            self.predictor = predictor

        def answer(self, x):
            return self.predictor.cached(x)

    predictor = ftsafe.share(Predictor(), harmless=["cache"])
    service = ftsafe.share(Service(predictor))
    for call in (predictor.cached, service.answer):
        with parked(predictor.layer, lambda call=call: call(1)):
            assert elsewhere(call, 2) == 2
    assert ftsafe.takes_turns(predictor) == ftsafe.takes_turns(service) == []


@pytest.mark.parametrize("method", ["stream", "stream_indirectly"])
@pytest.mark.parametrize("end", [list, lambda stream: stream.close()], ids=["exhausted", "closed"])
def test_a_generators_turn_lasts_until_it_ends_wherever_it_is_stepped(method, end):
    predictor = ftsafe.share(Predictor())
    first, second = getattr(predictor, method)(1), getattr(predictor, method)(2)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(next, first).result(LIMIT) == 1
        waiting = pool.submit(list, second)  # on the very thread that began the first
        wait_until(lambda: models.queue or waiting.done())
        assert not waiting.done() and elsewhere(next, first) == 1
        elsewhere(end, first)
        assert waiting.result(LIMIT) == [2, 2]


def test_one_thread_may_interleave_streams_and_calls_as_on_stock():
    def program(predictor):
        pairs = zip(predictor.stream(1), predictor.stream(2), strict=True)
        return [(pair, predictor.predict(3)) for pair in pairs]

    with warnings.catch_warnings(action="error"):
        assert program(ftsafe.share(Predictor())) == program(Predictor())
    assert not models.holders


@pytest.mark.parametrize(
    ("request_", "name"),
    [(lambda each: each.count(), "seen"), (lambda each: (each.predict(object()), each.recall()), "batch")],
    ids=["updated", "left for another method"],
)
def test_state_that_lasts_is_warned_about_once_when_a_second_thread_meets_it(request_, name, recwarn):
    predictor = ftsafe.share(Predictor())
    request_(predictor), request_(predictor)
    assert not recwarn
    [message] = elsewhere(warnings_of, request_, predictor) + elsewhere(warnings_of, request_, predictor)
    assert f"keeps {name} from one call to the next" in message and "per_thread" in message


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True, action="always") as said:
        function(*args)
    return [str(each.message) for each in said]


def test_scratch_state_and_caches_are_not_warned_about():
    predictor = ftsafe.share(Predictor())
    for method in (predictor.predict, predictor.cached):
        assert [elsewhere(warnings_of, method, number) for number in (1, 2, 3)] == [[]] * 3


def test_exclusive_keeps_a_shared_objects_calls_out(queued):
    predictor = ftsafe.share(Predictor())
    with ftsafe.exclusive(predictor):
        waiting = queued(predictor.recall)
        predictor.batch = 7
    assert waiting.result(LIMIT) == 7


def test_two_first_calls_that_wait_for_each_other_both_run():
    class Meeting:
        def __init__(self):
            self.barrier = threading.Barrier(2)

        def meet(self):
            return self.barrier.wait(5)

    meeting = ftsafe.share(Meeting())
    assert {call.result(LIMIT) for call in [spawn(meeting.meet), spawn(meeting.meet)]} == {0, 1}


def test_async_methods_still_work_and_are_named():
    class Service(Predictor):
        async def reply(self, x):
            return self.predict(x)

    with pytest.warns(ftsafe.FtsafeWarning, match=r"async methods of Service \(reply\)"):
        service = ftsafe.share(Service())
    assert inspect.iscoroutinefunction(service.reply) and asyncio.run(service.reply(1)) == 1


@pytest.mark.parametrize(
    ("thing", "harmless", "message"),
    [
        ({}, (), "written in Python, not a dict"),
        (len, (), "not a builtin_function_or_method"),
        (Predictor, (), "not the class Predictor"),
        (Predictor(), [3], "names of attributes, not 3"),
        (Predictor(), None, "names of attributes, not None"),
        (Predictor(), ["layer.cache"], "at any depth, not 'layer.cache'"),
    ],
)
def test_bad_input_names_the_cause(thing, harmless, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ftsafe.share(thing, harmless=harmless)
