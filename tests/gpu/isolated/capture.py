"""The shim for graph captures."""

import gc
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import ftsafe
from ftsafe._torch import captures, cuda, rng_shared
from simulated import DEVICE, ones, sim, wait_until_queued
from support import LIMIT, elsewhere, spawn, wait_until

# The stricter rule of torch 2.11, whichever torch this is. tests/cuda has each release's own.
cuda.CAPTURE_TAKES_GENERATOR = True


@pytest.fixture(autouse=True)
def shim():
    with ExitStack() as stack:
        stack.enter_context(ftsafe.patched(only="torch.graph_capture"))
        assert ftsafe.status()["torch.graph_capture"].state == "active"
        yield stack
    assert not captures.is_underway("sim")


@contextmanager
def capturing():
    """A capture that has to come out right."""
    data, graph = ones(), sim.CUDAGraph()
    with sim.graph(graph):
        yield
        result = data * 2
    graph.replay()
    assert result.tolist() == [2] * 4


def training_step_replayed():
    torch.manual_seed(0)
    weight, graph, threads = ones().requires_grad_(), sim.CUDAGraph(), []
    weight.register_hook(lambda _: threads.append(threading.get_ident()))
    with sim.graph(graph):
        torch.dropout(weight * 3, 0.5, True).sum().backward()
    return [graph.replay() or weight.grad.tolist() for _ in range(3)], threads == [threading.get_ident()]


def test_one_thread_keeps_its_results_its_random_ops_and_autograds_thread():
    with mock.patch("threading.active_count", return_value=1):  # pytest's timer is a thread
        shimmed = training_step_replayed()
    assert not rng_shared.is_guarded()
    with mock.patch.multiple(sim.CUDAGraph, **stock(sim.CUDAGraph)), mock.patch.multiple(sim.graph, **stock(sim.graph)):
        assert shimmed == training_step_replayed()


def stock(kind):
    return {name: method.__wrapped__ for name, method in vars(kind).items() if hasattr(method, "__wrapped__")}


def test_a_thread_that_starts_during_the_first_capture_is_guarded_too():
    with mock.patch("threading.active_count", return_value=1), capturing():
        drawing = spawn(torch.rand, 4, device=DEVICE)
        wait_until_queued(drawing)
    assert drawing.result(LIMIT).shape == (4,)


def another_capture():
    with capturing():
        pass


def replay_with_draws():
    with sim.graph(graph := sim.CUDAGraph()):
        torch.rand(4, device=DEVICE)
    return graph.replay


@pytest.mark.parametrize(
    "make",
    [
        lambda: sim.synchronize,
        lambda: lambda: sim.synchronize(device=DEVICE),
        lambda: another_capture,
        lambda: lambda: torch.dropout(ones(), 0.5, True),
        replay_with_draws,
    ],
)
def test_what_would_spoil_a_capture_waits_for_it(make):
    action = make()
    with capturing():
        other = spawn(action)
        wait_until_queued(other)
    other.result(LIMIT)


@pytest.mark.parametrize(
    "action",
    [
        lambda: ones().sum().item(),
        lambda: torch.empty(1 << 20, device=DEVICE),
        lambda: sim.empty_cache(),
        lambda: sim.synchronize(1),
        lambda: torch.rand(4, device="sim:1"),
        lambda: torch.rand(4),
        lambda: torch.rand(4, device=DEVICE, generator=sim.Generator()),
    ],
)
def test_all_else_goes_on_beside_it(action):
    with capturing():
        spawn(action).result(5)


def test_a_thread_that_launches_on_the_capturing_stream_is_part_of_the_capture():
    def draw(stream):
        with sim.stream(stream):
            return torch.rand(4, device=DEVICE)

    with sim.graph(graph := sim.CUDAGraph()):
        result = spawn(draw, sim.current_stream()).result(5)
    graph.replay()
    assert result.sum().item() > 0


@pytest.mark.parametrize("mode", [None, "global", "thread_local", "relaxed"])
@pytest.mark.parametrize("is_positional", [False, True])
def test_only_the_global_mode_is_changed(mode, is_positional):
    graph = sim.CUDAGraph()
    with sim.Stream():
        if mode is None or is_positional:
            graph.capture_begin(None, *filter(None, [mode]))
        else:
            graph.capture_begin(capture_error_mode=mode)
        graph.capture_end()
    assert graph._capture.mode == ("relaxed" if mode == "relaxed" else "thread_local")


@pytest.mark.parametrize("stream", [sim.default_stream(), None])
def test_a_failed_capture_raises_as_on_stock_and_ends_its_turn(stream):
    with sim.Stream(), pytest.raises(RuntimeError, match="captur"), sim.graph(sim.CUDAGraph(), stream=stream):
        sim.synchronize()
    elsewhere(another_capture)


def test_turning_the_shim_off_during_a_capture_leaves_nobody_waiting(shim):
    with capturing():
        other = spawn(torch.rand, 4, device=DEVICE)
        wait_until_queued(other)
        shim.close()
        assert "Offset increment" in str(other.exception(LIMIT))  # as on stock


def test_a_capture_that_is_dropped_unfinished_ends_its_turn():
    with sim.Stream():
        (graph := sim.CUDAGraph()).capture_begin()
    assert captures.is_underway("sim")
    state = vars(graph)
    del graph
    gc.collect()
    assert not captures.is_underway("sim")
    sim.CUDAGraph.capture_end.__wrapped__(mock.Mock(**state))


def test_a_captured_backward_does_not_wait_for_ever_behind_anothers_that_waits_for_the_capture():
    def their_backward():
        (leaf := ones().requires_grad_()).register_hook(draw)
        (leaf * 2).sum().backward()

    def draw(gradient):
        with pytest.raises(RuntimeError, match="Offset increment"):  # as on stock
            torch.rand_like(gradient)

    mine = ones().requires_grad_()
    with sim.graph(graph := sim.CUDAGraph()):
        theirs = spawn(their_backward)
        wait_until_queued(theirs)
        (mine * 3).sum().backward()
    graph.replay()
    assert mine.grad.tolist() == [3] * 4 and theirs.exception(LIMIT) is None


@pytest.mark.parametrize("shimmed", [False, True])
def test_cudas_own_classes_are_wrapped(shimmed):
    """torch's Python code, over a driver that only takes notes."""
    calls, cuda = [], torch.cuda

    def begin(graph, pool, capture_error_mode):
        calls.extend([capture_error_mode, spawn(cuda.synchronize)])
        wait_until_queued(calls[1]) if shimmed else wait_until(calls[1].done)

    started = mock.patch.multiple(
        cuda,
        _initialized=True,
        current_device=lambda: 0,
        device=lambda _: nullcontext(),
        is_current_stream_capturing=lambda: False,
    )
    steps = [name for name in vars(torch._C._CUDAGraph) if name.startswith(("capture_end", "instant", "_get_rng"))]
    driver = mock.patch.multiple(torch._C._CUDAGraph, capture_begin=begin, **dict.fromkeys(steps, lambda _: None))
    unwrap = (lambda method: method) if shimmed else (lambda method: method.__wrapped__)
    with started, driver, mock.patch.object(torch._C, "_cuda_synchronize") as synchronize:
        graph = cuda.CUDAGraph.__new__(cuda.CUDAGraph)
        graph._keep_graph = True
        unwrap(cuda.CUDAGraph.capture_begin)(graph)
        assert synchronize.called != shimmed
        graph.capture_end()
        calls[1].result(LIMIT)
    assert calls[0] == ("thread_local" if shimmed else "global") and synchronize.called
