import threading

import pytest
import torch

from support import LIMIT, spawn, wait_until

pytestmark = pytest.mark.every_stack


def blocked_submit(pool, nbytes, function=int):
    """Submit from another thread, and return once that thread is waiting for room."""
    before = pool.stats()["cpu"].submitted
    submitting = spawn(pool.on(nbytes=nbytes).submit, function)
    wait_until(lambda: pool.stats()["cpu"].submitted > before)
    assert not submitting.done()
    return submitting


def in_flight(pool):
    return pool.stats()["cpu"].bytes_in_flight


def test_submit_waits_for_room_and_cancelling_makes_some(make_pool, hold):
    pool = make_pool(max_bytes="1 KiB")
    hold(pool.on(nbytes=512))
    queued = pool.on(nbytes="512b").submit(int)
    submitting = blocked_submit(pool, 1)
    assert in_flight(pool) == 1024
    queued.cancel()
    submitting.result(LIMIT)
    assert in_flight(pool) == 513


def test_an_oversized_task_runs_alone_and_small_ones_do_not_pass_it(make_pool, hold):
    pool, seen = make_pool(3, max_bytes=100), []
    hold(pool.on(nbytes=10))
    waiting = [blocked_submit(pool, nbytes, lambda: seen.append(in_flight(pool))) for nbytes in (500, 10)]
    hold.release.set()
    for submitting in waiting:
        submitting.result(LIMIT).result(LIMIT)
    assert seen == [500, 10]


def test_tensor_arguments_count_once_each_unless_nbytes_is_given(make_pool):
    pool, tensor = make_pool(max_bytes="1MB"), torch.ones(10)

    def task(*_, **__):
        return in_flight(pool)

    assert pool.submit(task, tensor, [tensor, {"a": torch.ones(5)}], b=torch.ones(1)).result(LIMIT) == 64
    assert pool.on(nbytes=0).submit(task, tensor).result(LIMIT) == 0


def test_a_worker_that_submits_does_not_wait_for_its_own_bytes(make_pool):
    pool = make_pool(max_bytes=100)
    full = pool.on(nbytes=100)
    assert full.submit(full.submit, in_flight, pool).result(LIMIT).result(LIMIT) == 100


@pytest.mark.parametrize("cancel", [False, True])
def test_shutdown_resolves_a_task_whose_submitter_waits_for_room(make_pool, hold, cancel):
    pool = make_pool(2, max_bytes=1)
    hold(pool.on(nbytes=1))
    submitting = blocked_submit(pool, 1)
    pool.shutdown(wait=False, cancel_futures=cancel)
    hold.release.set()
    pool.shutdown()
    task = submitting.result(LIMIT)
    assert task.done() and task.cancelled() == cancel


def test_many_submitters_never_exceed_the_budget(make_pool):
    pool, start = make_pool(4, max_bytes=100), threading.Barrier(4)

    def flood(nbytes):
        start.wait()
        tasks = [pool.on(nbytes=nbytes).submit(in_flight, pool) for _ in range(200)]
        return max(task.result(LIMIT) for task in tasks)

    def flood_and_cancel():
        start.wait()
        return sum(pool.on(nbytes=20).submit(int).cancel() for _ in range(200))

    peaks, cancelled = [spawn(flood, nbytes) for nbytes in (10, 45, 70)], spawn(flood_and_cancel).result(LIMIT)
    assert max(peak.result(LIMIT) for peak in peaks) <= 100
    pool.wait()
    assert pool.stats()["cpu"] == (4, 800, 0, 800 - cancelled, 0, cancelled, 0, 0)
