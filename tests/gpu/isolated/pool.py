"""DevicePool's streams. The pool needs no shims."""

import dataclasses
import threading
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import pytest
import torch

import ftsafe
from ftsafe.stress.simulated_device import queues
from simulated import DEVICE, ones, sim, stalled
from support import LIMIT, elsewhere, wait_until


@pytest.fixture
def pool():
    with ftsafe.DevicePool({DEVICE: 2, "cpu": 1}) as pool:
        yield pool


@pytest.fixture
def gpu(pool):
    return pool.on(DEVICE)


@pytest.fixture
def go():
    event = threading.Event()
    yield event
    event.set()


def assert_pending(future):
    with pytest.raises(TimeoutError):
        future.result(0.1)


def test_a_short_task_passes_a_long_kernel_and_no_worker_waits_for_the_whole_device(gpu, go):
    launched, before = threading.Event(), sim.synchronizations
    slow = gpu.submit(lambda: (sim.enqueue(go.wait), launched.set()))
    launched.wait(LIMIT)
    assert gpu.submit(lambda: ones().sum().item()).result(LIMIT) == 4
    assert_pending(slow)
    go.set()
    slow.result(LIMIT)
    assert sim.synchronizations == before


@pytest.mark.parametrize("where", [DEVICE, "cpu"])
@pytest.mark.parametrize("make_stream", [sim.default_stream, sim.Stream])
@pytest.mark.parametrize("home", [DEVICE, "sim:1"])
def test_a_task_reads_what_its_submitter_had_queued(pool, where, make_stream, home):
    data, stream = ones(home), make_stream(home)
    with stalled(stream), sim.stream(stream), sim.device(0):
        data.fill_(2)
        reading = pool.on(where).submit(lambda tensors: tensors[0].sum().item(), [data])
        assert_pending(reading)
    assert reading.result(LIMIT) == 8


def test_warmup_follows_the_constructors_stream():
    data, seen = ones(), []
    sim._sleep(100_000_000)
    data.fill_(2)
    ftsafe.DevicePool({DEVICE: 1}, warmup=lambda _: seen.append(data.sum().item())).shutdown()
    assert seen == [8]


@pytest.mark.parametrize(
    "enter", [sim.stream, lambda stream: stream, lambda stream: sim.set_stream(stream) or sim.device(0)]
)
@pytest.mark.parametrize("raises", [False, True])
def test_the_future_waits_for_a_stream_that_the_task_made(gpu, go, enter, raises):
    data = ones()

    def task():
        with enter(sim.Stream()):
            sim.enqueue(go.wait)
            data.fill_(3)
            assert not raises

    future = gpu.submit(task)
    assert_pending(future)
    go.set()
    assert bool(future.exception(LIMIT)) == raises and data.tolist() == [3] * 4


def on_a_thread(work):
    (thread := threading.Thread(target=work)).start()
    thread.join(LIMIT)


def on_a_side_stream(work):
    with sim.stream(sim.Stream()):
        work()


@pytest.mark.parametrize(
    "launch",
    [
        lambda kernel, _: sim.Stream().cuda_stream.enqueue(kernel),
        lambda kernel, _: sim.Stream("sim:1").cuda_stream.enqueue(kernel),
        lambda kernel, _: on_a_thread(lambda: sim.enqueue(kernel)),
        lambda kernel, _: on_a_thread(lambda: on_a_side_stream(lambda: sim.enqueue(kernel))),
        lambda kernel, helpers: helpers.submit(sim.enqueue, kernel).result(LIMIT),
    ],
)
def test_the_future_waits_for_raw_handles_and_the_tasks_own_threads(gpu, go, launch):
    with ThreadPoolExecutor(1) as helpers:
        helpers.submit(int).result(LIMIT)  # its thread is older than the task
        future = gpu.submit(launch, go.wait, helpers)
        assert_pending(future)
        go.set()
        future.result(LIMIT)


def test_a_task_that_only_looks_at_a_stream_does_not_wait_for_it(gpu):
    with stalled(side := sim.Stream()):
        assert gpu.submit(hash, side).result(LIMIT / 2) == hash(side)


def test_a_thread_that_outlives_its_task_is_not_charged_to_the_next(gpu, go):
    begin = threading.Event()
    late = threading.Thread(target=lambda: (begin.wait(LIMIT), on_a_side_stream(lambda: sim.enqueue(go.wait))))
    gpu.submit(late.start).result(LIMIT)
    gpu.submit(lambda: (begin.set(), late.join(LIMIT))).result(LIMIT / 2)


def test_torchs_own_stream_class_still_works_as_a_block(gpu):
    def block():
        with pytest.raises(KeyError), torch.Stream("cpu") as stream:
            raise KeyError
        return type(stream)

    if not hasattr(torch.Stream, "__exit__"):
        pytest.skip("torch.Stream is no context manager in this version")
    assert gpu.submit(block).result(LIMIT) is block() is torch.Stream


def test_the_future_does_not_wait_for_what_others_add_to_that_stream_later(gpu, go):
    side, left, added = sim.Stream(), threading.Event(), threading.Event()

    def task():
        with sim.stream(side):
            ones()
        left.set()
        added.wait(LIMIT)

    future = gpu.submit(task)
    left.wait(LIMIT)
    with stalled(side):
        added.set()
        future.result(LIMIT / 2)


def test_an_argument_outlives_the_kernels_that_read_it(gpu, go):
    launched = threading.Event()

    def task(tensors):
        sim.enqueue(go.wait)
        total = tensors.pop().sum()
        launched.set()
        return total

    future = gpu.submit(task, [ones()])
    launched.wait(LIMIT)
    assert_pending(future)
    go.set()
    assert future.result(LIMIT).item() == 4


@dataclasses.dataclass
class Box:
    content: object


def linear():
    layer = torch.nn.Linear(4, 1, bias=False, device=DEVICE).requires_grad_(False)
    layer.weight.fill_(1)
    return layer


@pytest.mark.parametrize(
    ("make", "unpack"),
    [
        (ones, lambda result: result),
        (lambda: {"key": (Box(ones()),)}, lambda result: result["key"][0].content),
        (linear, lambda result: result.weight),
    ],
)
@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_result_is_not_reused_under_the_stream_that_reads_it(pool, make, unpack, is_elsewhere):
    future, reader = pool.on(DEVICE).submit(make), sim.Stream() if is_elsewhere else sim.default_stream()
    pool.wait()
    with stalled(reader), sim.stream(reader):
        total = unpack(future.result(LIMIT)).sum()
        del future
        pool.shutdown()  # so that no worker has the last reference
    assert total.item() == 4


def test_a_tensor_that_the_task_put_into_an_argument_is_safe_too(pool):
    out = []
    pool.on(DEVICE).submit(lambda out: out.append(ones()), out).result(LIMIT)
    pool.shutdown()
    with stalled(sim.default_stream()):
        total = out.pop().sum()
    assert total.item() == 4


def test_callbacks_run_on_the_default_stream(gpu, go):
    streams, future = [], gpu.submit(go.wait)
    future.add_done_callback(lambda _: streams.append(sim.current_stream()))
    go.set()
    wait_until(lambda: streams)
    assert streams == [sim.default_stream()]


def test_no_new_stream_is_a_workers(gpu):
    assert gpu.submit(sim.current_stream).result(LIMIT) not in [sim.Stream() for _ in range(64)]


def test_a_task_submitted_inside_a_capture_runs_outside_it(gpu):
    data, graph = ones(), sim.CUDAGraph()
    with sim.graph(graph, capture_error_mode="thread_local"):
        doubled = data * 2
        tripled = gpu.submit(data.mul, 3).result(LIMIT)
    graph.replay()
    assert (doubled.tolist(), tripled.tolist()) == ([2] * 4, [3] * 4)


def test_a_task_can_capture(gpu):
    data, graph = ones(), sim.CUDAGraph()

    def capture():
        with sim.graph(graph):
            return data * 2

    doubled = gpu.submit(capture).result(LIMIT)
    gpu.submit(graph.replay).result(LIMIT)
    assert doubled.tolist() == [2] * 4


def test_a_spoiled_capture_fails_only_its_task():
    def spoil():
        with sim.graph(sim.CUDAGraph()):
            ones().sum().item()

    with ftsafe.DevicePool({DEVICE: 1}) as pool:
        stream = pool.submit(sim.current_stream).result(LIMIT)
        assert "capture" in str(pool.submit(spoil).exception(LIMIT))
        assert pool.submit(lambda: (sim.current_stream(), ones().sum().item())).result(LIMIT) == (stream, 4)


def test_a_capture_that_is_left_open_does_not_swallow_later_tasks():
    graph = sim.CUDAGraph()
    with ftsafe.DevicePool({DEVICE: 1}) as pool:
        assert "did not end it" in str(pool.submit(graph.capture_begin, None, "relaxed").exception(LIMIT))
        assert pool.submit(ones).result(LIMIT).tolist() == [1] * 4
    graph.capture_end()


def test_another_threads_global_capture_does_not_break_the_pool(gpu):
    with pytest.raises(RuntimeError, match="capture"), sim.Stream(), sim.graph(sim.CUDAGraph()):
        error = elsewhere(lambda: gpu.submit(ones).exception(LIMIT))
    assert "capturing" in str(error) and gpu.submit(ones).result(LIMIT).tolist() == [1] * 4


def test_the_janitor_puts_its_pass_off_during_a_capture():
    with ftsafe.patched(only="torch.graph_capture"), ftsafe.DevicePool({DEVICE: 1}, empty_cache_every=1) as pool:
        with sim.graph(sim.CUDAGraph()):
            pool.submit(int)
            pool.wait(timeout=LIMIT)
        assert pool.stats()[DEVICE].cache_passes == 0
        pool.submit(int)
        pool.wait(timeout=LIMIT)
        assert pool.stats()[DEVICE].cache_passes == 1


def test_a_fault_in_a_kernel_is_still_sticky(gpu):
    try:
        assert "device-side assert" in str(gpu.submit(sim.enqueue, lambda: 1 / 0).exception(LIMIT))
        with pytest.raises(BrokenExecutor):
            gpu.submit(int)
    finally:
        queues.faults.clear()
