import asyncio
import concurrent.futures as futures
import gc
import sys
import threading
import weakref

import pytest
import torch

import ftsafe
from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.propagation import _FROM_A_HOLDER, HeldBlock
from ftsafe._sync import request
from ftsafe._sync.lock import EXCLUSIVE, Lock
from support import LIMIT, spawn, wait_until

pytestmark = pytest.mark.every_stack


def test_map_as_completed_wait_and_asyncio_work(make_pool):
    pool = make_pool(3)
    assert list(pool.map(pow, range(20), [2] * 20)) == [n * n for n in range(20)]
    assert list(pool.on(" CPU ").map(abs, [-1, -2])) == [1, 2]
    tasks = [pool.submit(dict, fn=n) for n in range(20)]
    assert sorted(task.result()["fn"] for task in futures.as_completed(tasks, LIMIT)) == list(range(20))

    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool.on(torch.device("cpu")), pool.current_device)

    assert asyncio.run(main()) == torch.device("cpu")


def test_a_cancelled_tasks_callback_may_wait_for_it(make_pool, hold):
    pool, seen = make_pool(), []
    hold(pool)
    task = pool.submit(int)
    task.add_done_callback(lambda done: seen.append(futures.wait([done], LIMIT).done))
    assert task.cancel() and seen == [{task}]


def test_an_interrupted_shutdown_leaves_no_future_pending(make_pool, hold):
    def interrupt(_):
        raise KeyboardInterrupt

    pool = make_pool()
    hold(pool)
    tasks = [pool.submit(int) for _ in range(3)]
    tasks[0].add_done_callback(interrupt)
    with pytest.raises(KeyboardInterrupt):
        pool.shutdown(wait=False, cancel_futures=True)
    assert futures.wait(tasks, 0).done == set(tasks)


def test_wait_for_the_first_exception_wakes(make_pool, hold):
    pool, go = make_pool(2), threading.Event()
    tasks = [hold(pool), pool.on(after=go).submit(int, "x")]
    waiting = spawn(futures.wait, tasks, return_when=futures.FIRST_EXCEPTION)
    wait_until(lambda: tasks[1]._waiters)
    go.set()
    assert waiting.result(LIMIT).done == {tasks[1]}


@pytest.mark.parametrize("kind", [ValueError, SystemExit, KeyboardInterrupt])
def test_a_raising_task_or_callback_leaves_the_worker_alive(make_pool, hold, kind):
    def fail(*_):
        raise kind("mine")

    pool = make_pool()
    hold(pool).add_done_callback(fail)
    failed = pool.submit(fail)
    hold.release.set()
    with pytest.raises(kind, match="mine"):
        failed.result(LIMIT)
    assert pool.submit(int, "3").result(LIMIT) == 3
    assert pool.stats()["cpu"][:6] == (1, 3, 0, 2, 1, 0)


def test_a_cancelled_task_never_runs_and_wakes_its_waiters_at_once(make_pool, hold):
    pool, ran = make_pool(), []
    running, queued = hold(pool), pool.submit(ran.append, 1)
    sleeper = spawn(queued.result)
    assert queued.cancel() and queued.cancel() and not running.cancel()
    assert isinstance(sleeper.exception(LIMIT), futures.CancelledError)
    assert futures.wait([queued], 0).done == {queued}
    hold.release.set()
    pool.wait()
    assert ran == []


def test_timeouts(make_pool, hold):
    pool = make_pool()
    running = hold(pool)
    for wait in (running.result, running.exception, pool.wait):
        with pytest.raises(TimeoutError):
            wait(timeout=0.01)


def test_wait_covers_tasks_that_tasks_and_callbacks_submit(make_pool, hold):
    pool, ran = make_pool(2), []
    hold(pool).add_done_callback(lambda _: pool.submit(pool.submit, ran.append, 1))
    hold.release.set()
    pool.wait("cpu")
    assert ran == [1]


@pytest.mark.parametrize(
    "wait",
    [
        lambda pool: pool.wait(),
        lambda pool: pool.shutdown(),
        lambda pool: pool.submit(int).result(),
        lambda pool: pool.submit(int).exception(5),
        lambda pool: list(pool.map(int, "1")),
        lambda pool: futures.wait([pool.submit(int)]),
        lambda pool: next(futures.as_completed([pool.submit(int)])),
    ],
)
def test_a_worker_waiting_on_its_own_pool_gets_an_error(make_pool, wait):
    pool = make_pool()
    with pytest.raises(RuntimeError, match="worker cannot wait for"):
        pool.submit(wait, pool).result(LIMIT)
    assert pool.submit(int).result(LIMIT) == 0


def test_a_worker_may_read_finished_futures_and_wait_on_another_pool(make_pool):
    pool, other = make_pool(), make_pool()
    earlier = pool.submit(int, "1")
    assert pool.submit(lambda: earlier.result() + other.submit(int, "2").result()).result(LIMIT) == 3


def modes():
    dtype = (torch.ones(1, 1) @ torch.ones(1, 1)).dtype
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), dtype, torch.is_autocast_cache_enabled()


@pytest.mark.parametrize(
    "block", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.float16, cache_enabled=False)]
)
def test_a_task_has_its_submitters_modes_and_the_next_does_not(make_pool, hold, block):
    pool = make_pool()
    hold(pool)
    with block():
        inside, expected = pool.submit(modes), modes()
    pool.submit(torch.set_grad_enabled, False)
    outside = pool.submit(modes)
    hold.release.set()
    assert inside.result(LIMIT) == expected != modes() == outside.result(LIMIT)


def test_a_task_sees_its_submitters_scopes_but_not_its_locks_or_the_pool_makers(make_pool):
    with Overrides({"maker": 1}):
        pool = make_pool()
        assert spawn(lambda: pool.submit(request.lookup, "maker").result()).result(LIMIT) is None
    with Overrides({"scope": 1}) as scope, HeldBlock(Lock("the lock"), EXCLUSIVE, "the submitter"):
        assert pool.submit(request.current).result(LIMIT) == (scope, _FROM_A_HOLDER)


def test_a_task_waits_for_its_event(make_pool):
    pool, event, order = make_pool(), threading.Event(), []
    task = pool.on(after=event).submit(order.append, "task")
    wait_until(task.running)
    order.append("event")
    event.set()
    task.result(LIMIT)
    assert order == ["event", "task"]

    abandoned = pool.on(after=threading.Event()).submit(order.append, "never")
    wait_until(abandoned.running)
    pool.shutdown(cancel_futures=True)
    assert isinstance(abandoned.exception(), futures.CancelledError)


def test_warmup_runs_once_on_each_worker_and_its_error_reaches_the_constructor(make_pool):
    seen = []
    make_pool(3, warmup=lambda device: seen.append((threading.current_thread(), device)))
    assert len(set(seen)) == len(seen) == 3 and seen[0][1] == torch.device("cpu")

    seen.clear()
    with pytest.raises(ZeroDivisionError):
        make_pool(2, warmup=lambda _: 1 / (len(seen.append(threading.current_thread()) or seen) < 2))
    wait_until(lambda: not any(thread.is_alive() for thread in seen))


def test_an_idle_worker_keeps_no_result_alive(make_pool):
    pool = make_pool()
    task = pool.submit(lambda: [torch.ones(8)])
    tensor = weakref.ref(task.result(LIMIT)[0])
    pool.wait()
    with ftsafe.gc_paused():
        del task
        wait_until(lambda: tensor() is None)


def test_a_sleeping_submitter_keeps_no_argument_alive(make_pool, hold):
    pool = make_pool()
    hold(pool)
    argument = [torch.ones(8)]
    tensor = weakref.ref(argument[0])
    pool.submit(len, argument)
    del argument
    last = pool.submit(wait_until, lambda: tensor() is None)
    spawn(lambda: (wait_until(lambda: last._condition._waiters), hold.release.set()))
    with ftsafe.gc_paused():
        last.result()


def test_a_failed_task_leaves_no_cycle_around_its_tensors(make_pool):
    pool, tensor = make_pool(), torch.ones(8)
    watch = weakref.ref(tensor)
    with ftsafe.gc_paused():
        assert isinstance(pool.submit(lambda _: 1 / 0, tensor).exception(LIMIT), ZeroDivisionError)
        del tensor
        wait_until(lambda: watch() is None)


def test_a_dropped_pool_finishes_its_tasks_and_ends_its_workers(hold):
    pool = ftsafe.DevicePool({"cpu": 1})
    hold(pool)
    task = pool.submit(threading.current_thread)
    del pool
    gc.collect()
    hold.release.set()
    task.result(LIMIT).join(LIMIT)
    assert not task.result().is_alive()


def test_ctrl_c_in_the_block_cancels_what_has_not_started(hold):
    with pytest.raises(KeyboardInterrupt), ftsafe.DevicePool({"cpu": 1}) as pool:
        running, queued = hold(pool), pool.submit(int)
        queued.add_done_callback(lambda _: hold.release.set())
        raise KeyboardInterrupt
    assert queued.cancelled() and running.done()


@pytest.mark.parametrize("nbytes", [0, 8])
def test_ctrl_c_at_any_call_in_submit_leaves_the_pool_sound(make_pool, nbytes):
    pool = make_pool(max_bytes=8)
    submit = pool.on(nbytes=nbytes).submit

    def interrupt(frame, event, _):
        nonlocal countdown
        if (
            event in ("call", "c_return")
            and "ftsafe" in frame.f_globals["__name__"]
            and not (countdown := countdown - 1)
        ):
            raise KeyboardInterrupt

    for position in range(1, 100):
        countdown = position
        try:
            sys.setprofile(interrupt)
            submit(int)
            break
        except KeyboardInterrupt:
            pool.wait(timeout=LIMIT)
            assert pool.stats()["cpu"].bytes_in_flight == 0
            assert submit(int).result(LIMIT) == 0
            pool.wait()
        finally:
            sys.setprofile(None)
    assert 5 < position < 99


def test_the_default_pool_has_cpu_workers():
    with ftsafe.DevicePool() as pool:
        assert pool.stats()["cpu"].workers >= 1


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"workers": {"cuda:99": 1}}, ValueError, "no device 'cuda:99'; it has cpu"),
        ({"workers": {"gpu": 1}}, ValueError, "no device 'gpu'"),
        ({"workers": {0: 1}}, TypeError, "such as 'cuda:0'"),
        ({"workers": {"cpu": 0}}, ValueError, r"workers\['cpu'\] must be at least 1"),
        ({"workers": {"cpu": 1.5}}, TypeError, "whole number"),
        ({"workers": {}}, ValueError, "at least one worker"),
        ({"workers": 4}, TypeError, "map devices to counts"),
        ({"max_bytes": "lots"}, ValueError, "max_bytes must be"),
        ({"workers": {"cpu": 1}, "max_bytes": {"cuda": 1}}, ValueError, "this pool has no device 'cuda'"),
        ({"empty_cache_every": 0}, ValueError, "empty_cache_every must be at least 1"),
        ({"warmup": 3}, TypeError, "warmup must be"),
    ],
)
def test_bad_settings_are_named(options, kind, message):
    with pytest.raises(kind, match=message):
        ftsafe.DevicePool(**options)


def test_bad_calls_are_named(make_pool):
    pool = make_pool()
    with pytest.raises(ValueError, match="this pool has no device 'cuda:0'"):
        pool.on("cuda:0")
    with pytest.raises(ValueError, match="nbytes must be 0 or more"):
        pool.on(nbytes=-1)
    with pytest.raises(TypeError, match="after must be"):
        pool.on(after=3)
    with pytest.raises(RuntimeError, match="not a DevicePool worker"):
        pool.current_device()
    pool.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)
    assert pool.stats()["cpu"].submitted == 0


@pytest.mark.parametrize("wait", [lambda future: future.result(), lambda future: futures.wait([future])])
def test_a_holder_that_waits_for_a_task_lends_it_the_lock(make_pool, monkeypatch, wait):
    monkeypatch.setenv("FTSAFE_ON_STALL", "wait")
    lock = Lock("the lock")

    def task():
        with lock.hold(EXCLUSIVE, "the task", timeout=LIMIT / 3):
            return "done"

    with HeldBlock(lock, EXCLUSIVE, "the submitter"):
        wait(future := make_pool().submit(task))
    assert future.result() == "done"


def modes_in_force():
    ones = torch.ones(2, 2, requires_grad=True)
    product = ones @ ones
    with torch.autocast("cpu"):
        lowered = torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled(), torch.autocast_increment_nesting()
        torch.autocast_decrement_nesting()
    return (
        (product.dtype, product.device, product.requires_grad, lowered, torch.get_default_device()),
        (torch.get_num_threads(), torch._C._len_torch_dispatch_stack(), torch._C._is_multithreading_enabled()),
        (product.requires_grad and product.is_cpu and product.grad_fn._saved_self.tolist(), len(request.current())),
        torch._C._get_graph_executor_optimize(),
    )


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "leave_on",
    [
        lambda: torch.set_autocast_enabled("cpu", True),
        lambda: torch.autocast("cpu", torch.float16, cache_enabled=False).__enter__(),
        lambda: torch.set_default_device("meta"),
        lambda: (kept.append(block := torch.jit.optimized_execution(False)), block.__enter__()),
        lambda: torch.autograd.set_multithreading_enabled(False),
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, torch.clone).__enter__(),
        lambda: torch.utils._python_dispatch.BaseTorchDispatchMode().__enter__(),
        lambda: (kept.append(block := torch.inference_mode()), block.__enter__()),
        lambda: request.Scope().open(),
    ],
)
def test_modes_that_a_task_leaves_on_do_not_reach_the_next(leave_on):
    with ftsafe.DevicePool({"cpu": 1}) as pool:
        before = pool.submit(modes_in_force).result(LIMIT)
        assert pool.submit(lambda: (leave_on(), modes_in_force())[1]).result(LIMIT) != before
        assert pool.submit(modes_in_force).result(LIMIT) == before
        for scope in list(request._open_scopes):
            scope.close()


kept = []


def test_modes_that_the_warm_up_set_stay():
    with ftsafe.DevicePool({"cpu": 1}, warmup=lambda _: torch.set_default_device("meta")) as pool:
        pool.submit(torch.set_default_device, "cpu")
        assert pool.submit(torch.ones, 1).result(LIMIT).is_meta
        pool.submit(torch.set_default_device, None).result(LIMIT)
