import os
import threading
from unittest import mock

import pytest
import torch

import ftsafe
from ftsafe._devices import copy_gate
from ftsafe._devices.copy_gate import devices
from ftsafe._torch import copies
from ftsafe.stress import simulated_device
from support import LIMIT, elsewhere, run_program, spawn, wait_until

ftsafe.install(only="torch")
DEVICE = simulated_device.set_up(devices=2)
X = torch.arange(4.0)
THERE = X.to(DEVICE)
torch.sim.empty_cache()  # finds two devices in use


@pytest.fixture(autouse=True)
def nothing_collides():
    yield
    torch.sim.during_copy = lambda: None
    assert torch.sim.collisions == 0
    wait_until(lambda: not devices.holders)


def test_a_process_that_uses_one_device_has_no_kernel_until_it_asks():
    run_program("""
        import ftsafe.auto, torch
        from ftsafe.stress import simulated_device

        def gated():
            keys = ("CPU", "CUDA", "PrivateUse1", "BackendSelect")
            return [key for key in keys if torch._C._dispatch_has_kernel_for_dispatch_key("aten::copy_", key)]

        device = simulated_device.set_up()
        with ftsafe.DevicePool({device: 1}, empty_cache_every=1) as pool:
            pool.submit(torch.ones(1).to, device).result()
        torch.sim.empty_cache()
        torch.cuda.empty_cache()
        assert (gated(), torch.sim.cache_passes) == ([], 2) and "__new__" not in vars(torch.Tensor)
        with ftsafe.device_lock(device):
            assert gated() == ["PrivateUse1"]
    """)


def test_a_backend_with_a_copy_kernel_of_its_own_keeps_it():
    run_program("""
        import ftsafe, threading, torch
        from ftsafe.stress import simulated_device

        device, library, seen = simulated_device.set_up(), torch.library.Library("aten", "IMPL"), []
        there = torch.empty(1, device=device)
        library.impl("copy_", lambda target, *_: seen.append(threading.current_thread().name) or target, "PrivateUse1")
        with ftsafe.device_lock(device):
            (other := threading.Thread(target=there.copy_, args=[torch.ones(1)], name="other")).start()
            other.join(0.2)
            there.copy_(torch.ones(1).double())
        other.join()
        assert seen == ["MainThread", "other"], seen
    """)


@pytest.mark.parametrize(
    ("contexts", "reserved", "used"), [({3}, {3}, [3]), ({0, 3}, {3}, [3]), ({0, 3}, {0, 3}, [0, 3])]
)
def test_a_rank_that_sees_eight_gpus_uses_those_on_which_it_has_memory(contexts, reserved, used):
    cuda = mock.patch.multiple(
        torch.cuda, _initialized=True, device_count=lambda: 8, memory_reserved=lambda index: index in reserved
    )
    with cuda, mock.patch.object(torch._C, "_cuda_hasPrimaryContext", contexts.__contains__):
        assert copies.indices_in_use("cuda") == used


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
        wait_until(lambda: devices.queue)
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
        wait_until(lambda: devices.queue)

    torch.sim.during_copy = queue_another
    with ftsafe.serial_copies():
        X.to(DEVICE)
    assert second[0].result(LIMIT).is_sim


def test_empty_cache_inside_a_copy_is_deferred():
    passes = torch.sim.cache_passes
    torch.sim.during_copy = torch.sim.empty_cache
    there = X.to(DEVICE)
    torch.sim.during_copy = lambda: None
    assert torch.sim.cache_passes == passes + 1
    assert torch.equal(there.cpu(), X)


def test_accelerator_empty_cache_waits_for_a_copy_in_flight():
    emptying = []

    def start_emptying():
        emptying.append(spawn(torch.accelerator.empty_cache))
        wait_until(lambda: devices.queue)
        empty.assert_not_called()

    torch.sim.during_copy = start_emptying
    initialised = mock.patch("torch._C._accelerator_isAllocatorInitialized", return_value=True)
    with initialised, mock.patch("torch._C._accelerator_emptyCache") as empty:
        X.to(DEVICE)
        emptying[0].result(LIMIT)
    empty.assert_called_once()


def test_empty_cache_waits_for_a_peer_copy_that_is_queued_and_keeps_nobody_out_meanwhile():
    kernel_ends, stream, passes = threading.Event(), torch.sim.Stream(DEVICE), torch.sim.cache_passes
    with torch.sim.stream(stream):
        queued = lambda: torch.sim.enqueue(lambda: kernel_ends.wait(LIMIT))  # noqa: E731
        copy_gate._copy(torch.device("sim:1"), torch.device(DEVICE), queued)
    emptying = spawn(torch.sim.empty_cache)
    with pytest.raises(TimeoutError):
        emptying.result(0.1)
    assert elsewhere(lambda: X.to(DEVICE).half().tolist()) == X.tolist() and torch.sim.cache_passes == passes
    kernel_ends.set()
    emptying.result(LIMIT)


def test_the_first_copy_between_two_gpus_runs_alone_and_later_ones_share():
    alone = []
    copy_gate._introduced_peers.clear()
    other = X.to("sim:1")
    torch.sim.during_copy = lambda: alone.append(bool(devices.writers))
    assert [each.device.index for each in (THERE.to("sim:1"), THERE.to("sim:1"), other.to(DEVICE))] == [1, 1, 0]
    assert alone == [True, False, True]


def test_a_copy_that_waits_for_its_second_device_does_not_hold_the_first():
    with ftsafe.device_lock("sim:1"):
        waiting = spawn(THERE.to, "sim:1")
        wait_until(lambda: devices.queue)
        with ftsafe.device_lock(DEVICE):
            assert not waiting.done()
    assert waiting.result(LIMIT).tolist() == X.tolist()


def test_locks_on_two_devices_in_opposite_orders_raise_at_once():
    both_inside = threading.Barrier(2)

    def cross(first, second):
        with ftsafe.device_lock(first):
            both_inside.wait(LIMIT)
            X.to(second)

    errors = [each.exception(LIMIT) for each in (spawn(cross, "sim:0", "sim:1"), spawn(cross, "sim:1", "sim:0"))]
    assert [type(error) for error in errors if error] == [ftsafe.DeadlockError]


def test_a_hook_on_the_device_sees_its_callers_blocks_and_holds_its_locks():
    model, seen = torch.nn.Linear(4, 1).to(DEVICE), []

    def backward():
        (output := model(THERE)).register_hook(lambda _: seen.append((torch.get_default_dtype(), model(THERE).shape)))
        output.register_hook(lambda _: seen.append(threading.current_thread() is threading.main_thread()))
        output.sum().backward()

    with ftsafe.exclusive(model), ftsafe.default_dtype("float64"):
        backward()
    backward()
    assert seen == [(torch.float64, (1,)), True, (torch.float32, (1,)), False]


def test_the_owner_runs_backward_while_anothers_backward_waits_on_autograds_thread():
    def forward():
        leaf = X.clone().requires_grad_()
        return leaf, (leaf.to(DEVICE) * 2).sum()

    (mine, my_loss), (theirs, their_loss) = forward(), forward()
    with ftsafe.device_lock(DEVICE):
        waiting = spawn(their_loss.backward)
        wait_until(lambda: devices.queue)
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
    monkeypatch.setattr(copy_gate, "EMPTY_CACHE_TIMEOUT", 0.01)
    monkeypatch.setattr(copy_gate, "JANITOR_TIMEOUT", 0.01)
    held = elsewhere(devices.acquire, copy_gate.whole(torch.device(DEVICE)), "another request")
    held.thread = None
    try:
        with pytest.warns(ftsafe.FtsafeWarning, match="empty_cache was skipped"):
            torch.sim.empty_cache()
        assert not copy_gate.try_empty_cache("sim")
        with (
            pytest.raises(TimeoutError, match=r"waited 0\.01 s for the device"),
            ftsafe.device_lock(DEVICE, timeout=0.01),
        ):
            pass
    finally:
        held.release()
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
