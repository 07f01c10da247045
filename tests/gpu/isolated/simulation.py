"""The simulated device has the faults that a GPU has. Without ftsafe."""

import threading
from contextlib import nullcontext

import pytest
import torch

from simulated import DEVICE, ones, sim, stalled
from support import LIMIT, elsewhere, spawn


def test_work_waits_for_its_own_stream_and_for_events_only():
    data, side, follower = ones(), sim.Stream(), sim.Stream()
    with stalled(side):
        with sim.stream(side):
            total = data.mul_(3).sum()
            done = side.record_event()
        follower.wait_event(done)
        with follower:
            later = data + 1
        assert data.tolist() == [1] * 4 and total.item() == 0
        assert not done.query() and not follower.query()
    follower.synchronize()
    assert done.query() and total.item() == 12 and later.tolist() == [4] * 4


@pytest.mark.parametrize("read", [lambda x: x.cpu().sum(), lambda x: x.sum().item(), lambda x: len(x.nonzero()) * 2])
def test_reading_back_blocks_behind_a_kernel(read):
    data = ones()
    with stalled(sim.default_stream()):
        reading = spawn(read, data * 2)
        with pytest.raises(TimeoutError):
            reading.result(0.05)
    assert reading.result(LIMIT) == 8


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_freed_block_is_reused_under_another_stream_unless_recorded(is_recorded):
    data, side = ones(), sim.Stream()
    with stalled(side):
        with sim.stream(side):
            total = data.sum()
        if is_recorded:
            data.record_stream(side)
        del data
    assert total.item() == 4 * is_recorded


def test_backward_runs_on_another_thread_and_on_the_forwards_stream():
    leaf, side, threads = ones().requires_grad_(), sim.Stream(), []
    with stalled(side), sim.stream(side):
        hidden = leaf * 3
        hidden.register_hook(lambda _: threads.append(threading.get_ident()))
        hidden.square().sum().backward()
    assert leaf.grad.tolist() == [18] * 4 and threads != [threading.get_ident()]


def test_draws_follow_the_devices_seed_and_leave_the_hosts_generator_alone():
    def draws():
        return [torch.randn(4, device=DEVICE), torch.dropout(ones(), 0.5, True), torch.randperm(9, device=DEVICE)]

    torch.manual_seed(1)
    host, first, second = torch.get_rng_state(), draws(), draws()
    sim.manual_seed(1)
    with stalled(sim.default_stream()):
        again = draws()
    assert all(map(torch.equal, first, again)) and not torch.equal(first[0], second[0])
    assert torch.equal(torch.get_rng_state(), host)


def test_a_graph_runs_only_when_replayed_and_draws_afresh():
    data, graph = ones(), sim.CUDAGraph()
    with sim.graph(graph):
        result = data * 2 + torch.rand(4, device=DEVICE)
    assert result.tolist() == [0] * 4
    data.fill_(5)
    sim.manual_seed(3)
    expected = [(10 + torch.rand(4, device=DEVICE)).tolist() for _ in range(2)]
    sim.manual_seed(3)
    assert [graph.replay() or result.tolist() for _ in range(2)] == expected


@pytest.mark.parametrize(
    ("action", "mode", "spoils"),
    [
        (lambda: ones().sum().item(), "global", True),
        (lambda: ones().sum().item(), "thread_local", False),
        (lambda: torch.empty(1 << 20, device=DEVICE), "global", True),
        (sim.synchronize, "thread_local", True),
        (lambda: sim.synchronize(1), "thread_local", False),
        (sim.empty_cache, "global", False),
    ],
)
def test_what_another_thread_may_do_during_a_capture(action, mode, spoils):
    graph, errors = sim.CUDAGraph(), []
    with sim.stream(sim.Stream()):
        graph.capture_begin(capture_error_mode=mode)
        errors.append(spawn(action).exception(LIMIT))
        errors.append(spawn(graph.capture_end).exception(LIMIT))
    assert ["captur" in str(error) for error in errors] == [spoils] * 2


def test_a_capture_takes_the_default_generator_from_other_threads_up_to_torch_2_11():
    outcome = pytest.raises(RuntimeError, match="Offset") if torch.__version__ < "2.12" else nullcontext()
    with sim.graph(sim.CUDAGraph(), capture_error_mode="thread_local"), outcome:
        assert elsewhere(torch.rand, 1, device=DEVICE).shape == (1,)


def test_the_second_device():
    there = (ones().to("sim:1") * 2).view(2, 2)
    assert str(there.device) == "sim:1" and there.to(DEVICE).tolist() == [[2, 2], [2, 2]]
    with sim.device(1):
        assert torch.rand(2, device="sim").device == there.device
