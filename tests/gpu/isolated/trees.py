"""The shim for reduce-overhead, on inductor's own bookkeeping. Only the recording of a graph is replaced."""

import logging
from contextlib import nullcontext

import pytest
import torch
from torch._inductor import cudagraph_trees as trees

import ftsafe
from support import elsewhere

HAS_MANAGERS_BY_THREAD = hasattr(trees, "_initialize_tls")
generation = trees.CUDAGraphTreeManager.get_curr_generation
compiled = torch.compile(lambda x: x + 1, backend="eager")


ftsafe.install(only="torch.compile_on_threads")


def shim(is_on=True):
    return ftsafe.patched(only="torch.graph_trees") if is_on else nullcontext()


def step():
    compiled(torch.ones(1))


@pytest.fixture(autouse=True)
def recordings(monkeypatch):
    made = []

    def record(model, inputs, *args, **options):
        trees.get_container(0)
        made.append(buffer := torch.zeros(4))
        replay = lambda inputs: [buffer.copy_(model(inputs)[0])]  # noqa: E731
        return replay, replay(inputs)

    monkeypatch.setattr(trees, "cudagraphify", record)
    yield made
    trees.reset_cudagraph_trees()


def graphed(model, **options):
    options = {"device_index": 0, "is_backward": False, "is_inference": True} | options
    return trees.cudagraphify_impl(model, [torch.ones(4)], (), **options)


def test_it_applies_to_this_torch():
    with shim():
        assert ftsafe.status()["torch.graph_trees"].state == "active"


def double(inputs):
    return [inputs[0] * 2]


@pytest.mark.parametrize("is_on", [False, True])
def test_one_thread_begins_a_generation_exactly_when_it_does_on_stock(is_on):
    def in_backward(action):
        leaf = torch.ones(1, requires_grad=True)
        leaf.register_hook(lambda _: action())
        return leaf.sum().backward

    def begins_one(action):
        before = generation()
        action()
        return generation() != before

    mark = torch.compiler.cudagraph_mark_step_begin
    with shim(is_on):
        assert list(map(begins_one, [step, int, in_backward(step), mark, step, mark])) == [1, 0, 1, 1, 0, 1]
        torch._dynamo.reset()
        trees.reset_cudagraph_trees()
        assert not trees.CUDAGraphTreeManager.user_invoked_mark_step()
        assert list(map(begins_one, [step, step, int])) == [1, 1, 0]


@pytest.mark.parametrize("is_on", [False, True])
@pytest.mark.parametrize("action", [step, torch.compiler.cudagraph_mark_step_begin])
def test_another_threads_step_does_not_free_this_threads_outputs(is_on, action):
    with shim(is_on):
        step()
        before = generation()
        elsewhere(action)
        assert (generation() == before) == is_on


def test_one_thread_records_once_and_replays(recordings):
    with shim():
        function = graphed(double)
        assert all(function([torch.ones(4)])[0] is recordings[0] for _ in range(3)) and len(recordings) == 1


def test_another_thread_never_gets_this_threads_buffers(recordings, caplog):
    with shim(), caplog.at_level(logging.WARNING, "ftsafe"):
        function = graphed(double)
        (mine,), (theirs,) = function([torch.ones(4)]), elsewhere(function, [torch.zeros(4)])
    assert (mine.tolist(), theirs.tolist()) == ([2] * 4, [0] * 4)
    assert (len(recordings), "without them" in caplog.text) == ((2, False) if HAS_MANAGERS_BY_THREAD else (1, True))


def test_inside_rng_the_code_runs_without_a_graph_on_aligned_inputs(recordings):
    def add_one_in_place(inputs):
        assert inputs[0].data_ptr() % 16 == 0
        return [inputs[0].add_(1)]

    whole = torch.zeros(5)
    with shim(), ftsafe.rng(0):
        graphed(add_one_in_place, mutated_input_idxs=(0,))([whole[1:]])
    assert whole.tolist() == [0, 1, 1, 1, 1] and not recordings
