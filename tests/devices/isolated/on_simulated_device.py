import os
import threading
from unittest import mock

import pytest
import torch

import ftsafe
from ftsafe._devices import copy_gate
from ftsafe._devices.device_doors import Entry
from ftsafe.stress import simulated_device
from support import LIMIT, elsewhere, spawn, wait_until

ftsafe.install(only="torch")
DEVICE = simulated_device.set_up()
GATE = copy_gate.door_of(torch.device(DEVICE)).gate
X = torch.arange(4.0)
THERE = X.to(DEVICE)


@pytest.fixture(autouse=True)
def nothing_collides():
    yield
    torch.sim.during_copy = lambda: None
    assert torch.sim.collisions == 0
    assert GATE.acquire_exclusive(0)
    GATE.release_exclusive()


@pytest.mark.parametrize(
    "copy",
    [
        lambda: X.to(DEVICE),
        lambda: X.to(THERE),
        lambda: X.sim(),
        lambda: THERE.cpu(),
        lambda: THERE.tolist(),
        lambda: X.type_as(THERE),
        lambda: THERE.copy_(X),
        lambda: X.clone().copy_(THERE),
        lambda: torch.tensor([1.0], device=DEVICE),
        lambda: torch.as_tensor(X, device=DEVICE),
        lambda: torch.nn.Linear(2, 2).to(DEVICE),
    ],
)
def test_every_route_to_a_copy_waits_for_device_lock(copy):
    with ftsafe.device_lock(" SIM:0 "):
        copying = spawn(copy)
        wait_until(lambda: GATE.waiting)
        assert elsewhere(lambda: (THERE.to(DEVICE), X.double())), "no-op and host calls pass"
        assert not copying.done()
    copying.result(LIMIT)


def test_copies_overlap_unless_serial_copies_is_open():
    meeting = threading.Barrier(2)
    torch.sim.during_copy = lambda: meeting.wait(LIMIT)
    assert all(future.result(LIMIT).is_sim for future in [spawn(X.to, DEVICE), spawn(X.to, DEVICE)])

    second = []

    def queue_another():
        torch.sim.during_copy = lambda: None
        second.append(spawn(X.to, DEVICE))
        wait_until(lambda: GATE.waiting)

    torch.sim.during_copy = queue_another
    with ftsafe.serial_copies():
        X.to(DEVICE)
    assert second[0].result(LIMIT).is_sim


def test_empty_cache_inside_a_copy_is_deferred_and_synchronizes_first():
    passes, synchronizations = torch.sim.cache_passes, torch.sim.synchronizations
    torch.sim.during_copy = torch.sim.empty_cache
    there = X.to(DEVICE)
    torch.sim.during_copy = lambda: None
    assert (torch.sim.cache_passes, torch.sim.synchronizations) == (passes + 1, synchronizations + 1)
    assert torch.equal(there.cpu(), X)


def test_accelerator_empty_cache_waits_for_a_copy_in_flight():
    emptying = []

    def start_emptying():
        emptying.append(spawn(torch.accelerator.empty_cache))
        wait_until(lambda: GATE.waiting)
        empty.assert_not_called()

    torch.sim.during_copy = start_emptying
    initialised = mock.patch("torch._C._accelerator_isAllocatorInitialized", return_value=True)
    with initialised, mock.patch("torch._C._accelerator_emptyCache") as empty:
        X.to(DEVICE)
        emptying[0].result(LIMIT)
    empty.assert_called_once()


def test_cuda_empty_cache_first_synchronizes_each_gpu_that_has_a_context():
    calls = []
    cuda = mock.patch.multiple(
        torch.cuda,
        _initialized=True,
        device_count=lambda: 3,
        is_current_stream_capturing=lambda: False,
        synchronize=calls.append,
    )
    driver = mock.patch.multiple(
        torch._C, _cuda_hasPrimaryContext=lambda index: index != 1, _cuda_emptyCache=lambda: calls.append("empty")
    )
    with cuda, driver:
        torch.cuda.empty_cache()
    assert calls == [0, 2, "empty"]


def test_the_first_copy_between_two_gpus_runs_alone_and_later_ones_share():
    ends = [mock.Mock(spec=["device"], device=torch.device("cuda", index)) for index in (0, 1)]
    gates = [copy_gate.door_of(end.device).gate for end in ends]
    copy = copy_gate._gated(lambda *_: [gate.holds_exclusive() for gate in gates])
    assert [copy(None, *ends), copy(None, *ends), copy(None, *reversed(ends))] == [[True] * 2, [False] * 2, [True] * 2]


def test_waiting_for_a_second_device_does_not_hold_the_first():
    first, second = (copy_gate.door_of(torch.device("cuda", index)) for index in (0, 1))

    def enter_both():
        entry = Entry(is_exclusive=True)
        return entry.enter([first, second], LIMIT), entry.leave()

    with second.gate.exclusive():
        entering = spawn(enter_both)
        wait_until(lambda: second.gate.waiting)
        with first.gate.exclusive(LIMIT):
            assert not entering.done()
    assert entering.result(LIMIT)[0]


def test_the_owner_runs_backward_while_anothers_backward_waits_on_autograds_thread():
    def forward():
        leaf = X.clone().requires_grad_()
        return leaf, (leaf.to(DEVICE) * 2).sum()

    (mine, my_loss), (theirs, their_loss) = forward(), forward()
    with ftsafe.device_lock(DEVICE):
        waiting = spawn(their_loss.backward)
        wait_until(lambda: GATE.waiting)
        my_loss.backward()
    waiting.result(LIMIT)
    assert mine.grad.tolist() == theirs.grad.tolist() == [2] * 4


def test_the_owner_nests_empties_the_cache_and_lends_the_lock_by_carry():
    passes = torch.sim.cache_passes
    with ftsafe.device_lock(THERE), ftsafe.device_lock("sim"):
        torch.sim.empty_cache()
        assert elsewhere(ftsafe.carry(X.to), DEVICE).is_sim
    assert torch.sim.cache_passes == passes + 1


def test_a_loaders_own_threads_pass_its_callers_lock(tmp_path):
    from ftsafe.stress.models import tiny_llama

    model = tiny_llama()
    model.save_pretrained(tmp_path)
    with ftsafe.device_lock("cpu"):
        assert type(model).from_pretrained(tmp_path, dtype=torch.bfloat16).dtype == torch.bfloat16


def test_writers_give_up_in_bounded_time(monkeypatch):
    monkeypatch.setattr(copy_gate, "EMPTY_CACHE_PATIENCE", 0.01)
    monkeypatch.setattr(copy_gate, "JANITOR_PATIENCE", 0.01)
    GATE.acquire_exclusive(holder="another thread")
    try:
        with pytest.warns(ftsafe.FtsafeWarning, match="empty_cache was skipped"):
            torch.sim.empty_cache()
        assert not copy_gate.try_empty_cache("sim")
        with pytest.raises(TimeoutError, match="kept sim"), ftsafe.device_lock(DEVICE, timeout=0.01):
            pass
    finally:
        GATE.release_exclusive("another thread")
    assert copy_gate.try_empty_cache("sim")


@pytest.mark.parametrize(("device", "message"), [("gpu0", "such as 'cuda:0'"), ("sim:3", "there is no device sim:3")])
def test_a_bad_device_is_named(device, message):
    with pytest.raises(ValueError, match=message), ftsafe.device_lock(device):
        pass


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_not_locked_out_by_a_thread_that_it_lacks():
    inside, leave = threading.Event(), threading.Event()

    def hold():
        with ftsafe.device_lock(DEVICE):
            inside.set()
            leave.wait(LIMIT)

    holding = spawn(hold)
    inside.wait(LIMIT)
    if not (pid := os.fork()):
        os._exit(0 if X.to(DEVICE).is_sim else 1)
    assert os.waitpid(pid, 0)[1] == 0
    leave.set()
    holding.result(LIMIT)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="reads the process's loaded libraries")
def test_the_linalg_library_loads_with_cuda_and_not_before():
    def is_loaded():
        with open("/proc/self/maps") as maps:
            return "libtorch_cuda_linalg" in maps.read()

    if ftsafe.status()["torch.cuda_linalg"].state == "not needed":
        pytest.skip("this torch has no CUDA")
    ftsafe.uninstall()
    with mock.patch("torch._C._cuda_init", lambda: None), ftsafe.patched(only="torch.cuda_linalg"):
        assert not is_loaded()
        torch._C._cuda_init()
        assert is_loaded()
    ftsafe.install(only="torch")
