"""What the GPU scenarios share. Each runs on CUDA where there is one, and otherwise on the simulated device."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

import ftsafe
from ftsafe.stress.trial import PATIENCE, Job, Trial

HAMMER_THREADS = 16

_graphs: list[Any] = []
"""Kept to the end: freeing a graph whose capture failed may abort."""


def gpu(trial: Trial) -> tuple[str, Any]:
    """Return the device, which becomes the current one, and its module."""
    device = trial.device()
    backend = torch.get_device_module(device)
    backend.set_device(device)
    return device, backend


def long_kernel(backend: Any) -> Job:
    """Occupy the current stream for a while. The result ends that early, where a kernel can be ended."""
    if not hasattr(backend, "enqueue"):
        backend._sleep(2_000_000_000)
        return lambda: None
    ended = threading.Event()
    backend.enqueue(lambda: ended.wait(PATIENCE))
    return ended.set


def new_graph(backend: Any) -> Any:
    _graphs.append(graph := backend.CUDAGraph())
    return graph


def capture_around(trial: Trial, device: str, meanwhile: Job, **options: Any) -> None:
    """Capture a graph while another thread runs `meanwhile`, and check the graph."""
    backend = torch.get_device_module(device)
    source, graph = torch.ones(64, device=device), new_graph(backend)
    source * 3 - 1  # a kernel's first launch loads it, which may wait for the device

    def on_the_device() -> None:
        backend.set_device(device)
        meanwhile()

    with backend.graph(graph, **options):
        tripled = source * 3
        other = trial.interject(on_the_device)
        result = tripled - 1
    other.join()
    source.fill_(4)
    graph.replay()
    trial.expect_equal(result.tolist(), [11] * 64, "the graph does not replay its own work")


@contextmanager
def seeded_for_all(seed: int) -> Iterator[None]:
    torch.manual_seed(seed)
    yield


def seeded(trial: Trial, seed: int) -> AbstractContextManager[Any]:
    return trial.opt_in(lambda: ftsafe.rng(seed), lambda: seeded_for_all(seed))


def hammer_against_serial(trial: Trial, device: str, job: Callable[[int], object], fault: str) -> None:
    """Run `job(thread_number)` for each number alone, then on that many threads at once."""
    threads, backend = max(trial.threads, HAMMER_THREADS), torch.get_device_module(device)
    serial = [job(number) for number in range(threads)]

    def compare(number: int) -> None:
        backend.set_device(device)
        trial.expect_equal(job(number), serial[number], fault)

    trial.hammer(compare, threads=threads)


def hammer_seeded(trial: Trial, device: str, job: Callable[[], object], fault: str) -> None:
    """The same for a job that draws. The serial runs use `torch.manual_seed` on both sides."""
    caller = threading.get_ident()

    def with_seed(number: int) -> object:
        with seeded_for_all(number) if threading.get_ident() == caller else seeded(trial, number):
            return job()

    hammer_against_serial(trial, device, with_seed, fault)


def pool_on(trial: Trial, device: str, workers: int, warmup: Job = lambda: None) -> Executor:
    """Return a DevicePool, or what a program does on stock: threads that wait for the device after each task."""
    if trial.shimmed:
        return ftsafe.DevicePool({device: workers}, warmup=lambda _: warmup())
    warmup()
    return _SynchronizingPool(device, workers)


class _SynchronizingPool(ThreadPoolExecutor):
    def __init__(self, device: str, workers: int) -> None:
        self._backend = torch.get_device_module(device)
        super().__init__(workers, initializer=self._backend.set_device, initargs=(device,))

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def finished() -> Any:
            result = fn(*args, **kwargs)
            self._backend.synchronize()
            return result

        return super().submit(finished)
