"""Whoever saves and restores a default generator gets stock's numbers, and takes none from another request."""

import random
import threading
from contextlib import contextmanager

import pytest
import torch
from torch.nn.functional import dropout
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import ftsafe
from ftsafe._torch.shared_generators import on_devices
from support import LIMIT, elsewhere, spawn

pytestmark = pytest.mark.every_stack


@contextmanager
def beside_an_idle_thread():
    done = threading.Event()
    idle = spawn(done.wait, LIMIT)
    with ftsafe.patched(only="torch.generator_rewinds"):
        yield
    done.set()
    idle.result(LIMIT)


def number():
    return int(torch.randint(2**62, ()))


def forked(seed=None):
    with torch.random.fork_rng(devices=[]):
        if seed is not None:
            torch.manual_seed(seed)
        return number(), torch.initial_seed()


def trained(function=lambda x: dropout(x, 0.5), is_reentrant=False):
    x = torch.ones(64, requires_grad=True)
    (y := checkpoint(function, x, use_reentrant=is_reentrant)).sum().backward()
    return y.tolist(), x.grad.tolist()


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend)(torch.ones(8, requires_grad=True))


def compiled_checkpoint():
    y = compiled(lambda x: checkpoint(lambda x: dropout(x, 0.5) * x, x, use_reentrant=False))
    y.sum().backward()
    return y.tolist()


def trying_it_out(graph, inputs):
    graph(*inputs)
    return graph.forward


def rewound_by_hand():
    compiled(torch.sin)
    state, first = random.getstate(), random.random()
    random.setstate(state)
    return first, random.random()


PROGRAMS = {
    "fork": forked,
    "seeded fork": lambda: forked(5),
    "checkpoint": trained,
    "reentrant": lambda: trained(is_reentrant=True),
    "nested": lambda: trained(lambda x: dropout(checkpoint(dropout, x, use_reentrant=False)) + forked(3)[1]),
    "a backend that draws": lambda: compiled(lambda x: dropout(x), trying_it_out).tolist(),
    "compiled checkpoint": compiled_checkpoint,
    "traced Python draw": lambda: compiled(lambda x: x + random.random()).tolist(),
    "Python's state": rewound_by_hand,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_flow_of_work_gets_stocks_numbers_beside_an_idle_thread(name):
    def run():
        torch.manual_seed(0), random.seed(0)
        return PROGRAMS[name](), number(), torch.initial_seed(), random.random()

    stock = run()
    with beside_an_idle_thread():
        assert run() == stock


def test_a_seeded_bystander_keeps_its_numbers_beside_a_seeded_fork():
    torch.manual_seed(1)
    theirs = [number() for _ in range(3)]
    torch.manual_seed(2)
    mine = [number() for _ in range(2)]
    with beside_an_idle_thread():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(2)
            elsewhere(torch.manual_seed, 1)
            got = [elsewhere(number), number(), elsewhere(number), number()]
        assert [*got, number()] == [theirs[0], mine[0], theirs[1], mine[1], theirs[2]]


def test_trainers_and_a_sampler_get_right_gradients_and_no_numbers_twice():
    def train():
        return [trained(lambda x: dropout(dropout(x, 0.3), 0.3)) for _ in range(60)]

    with beside_an_idle_thread():
        torch.manual_seed(7)
        trained()
        jobs = [spawn(train), spawn(train), spawn(lambda: [number() for _ in range(2000)])]
        *steps, numbers = [job.result(LIMIT) for job in jobs]
    masks = [tuple(y) for run in steps for y, gradient in run if y == gradient]
    assert len(set(masks)) == 120 and len(set(numbers)) == 2000 and torch.initial_seed() == 7


@pytest.mark.parametrize("draw", [torch.rand_like, dropout, torch.randn_like])
@pytest.mark.parametrize("kind", ["jagged", "pair"])
def test_rng_covers_wrapper_subclasses(kind, draw):
    if kind == "pair":
        tensor, plain = TwoTensor(torch.ones(16), torch.ones(16)), lambda pair: [pair.a.tolist(), pair.b.tolist()]
    else:
        tensor = torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=torch.jagged)
        plain = lambda jagged: jagged.values().tolist()  # noqa: E731
    torch.manual_seed(3)
    alone, state = plain(draw(tensor)), torch.get_rng_state()
    with ftsafe.rng(3):
        assert plain(draw(tensor)) == alone
    assert torch.get_rng_state().equal(state)


def test_a_thread_still_keeps_the_stream_of_a_block_that_has_ended(shims):
    ended, drawn = threading.Event(), []
    with ftsafe.rng(4):
        (thread := threading.Thread(target=lambda: (ended.wait(LIMIT), drawn.append(number())))).start()
    ended.set()
    thread.join(LIMIT)
    with ftsafe.rng(4):
        assert drawn == [number()]


def test_dynamo_does_not_look_inside_the_guarded_state_functions(recwarn):
    def rewinding(x):
        torch.set_rng_state(torch.get_rng_state())
        return x + 1

    with beside_an_idle_thread():
        forked()
        torch._dynamo.reset()
        torch._dynamo.utils.warn_once_cache.clear()
        assert torch.compile(rewinding, backend="eager")(torch.ones(1)).item() == 2
    assert not [warning for warning in recwarn if "Dynamo does not know" in str(warning.message)]


@pytest.mark.skipif(not hasattr(torch.accelerator, "random"), reason="this torch has no such module")
def test_the_accelerators_functions_read_the_callers_view(monkeypatch):
    generator = torch.Generator().manual_seed(1)  # plays the GPU's
    monkeypatch.setattr(on_devices, "_find", lambda: {torch.device("cuda", 0): generator})
    monkeypatch.setattr(torch._C, "_accelerator_getDefaultGenerator", lambda _: generator)
    monkeypatch.setattr(on_devices.common, "values", {})
    with beside_an_idle_thread():
        outside = ftsafe.carry(lambda: torch.accelerator.random.initial_seed(0))
        with torch.random.fork_rng():
            state, _ = generator.get_state(), generator.manual_seed(2)
            assert (elsewhere(outside), torch.accelerator.random.initial_seed(0)) == (1, 2)
            generator.set_state(state)
