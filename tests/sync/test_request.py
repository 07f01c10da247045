"""Blocks belong to the request: not to the thread, and not to another task on it."""

import asyncio
import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.propagation import ExplicitBlock
from ftsafe._sync import request
from ftsafe._sync.lock import EXCLUSIVE, Lock
from support import LIMIT, elsewhere, spawn, wait_until

pytestmark = pytest.mark.every_stack
follows_generators = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")


def look():
    return request.lookup("key")


def test_tasks_on_one_loop_keep_their_own_overrides_across_awaits_and_in_workers():
    async def task(value):
        with Overrides({"key": value}):
            await asyncio.sleep(0)
            return look(), await asyncio.to_thread(look)

    async def bystander():
        return look()

    async def main():
        return await asyncio.gather(task("a"), task("b"), bystander())

    assert asyncio.run(main()) == [("a", "a"), ("b", "b"), None]


def test_a_copy_of_the_context_sees_a_block_only_while_it_is_open():
    with Overrides({"key": 1}):
        copy = contextvars.copy_context()
        assert elsewhere(copy.run, look) == 1
    assert copy.run(look) is None


def test_state_that_torch_keeps_by_thread_is_set_on_a_thread_that_inherited_the_context():
    entered = []

    @contextmanager
    def on_a_thread():
        entered.append(threading.get_ident())
        yield

    with Overrides({"key": 1}, in_other_threads=on_a_thread):
        (thread := threading.Thread(target=look)).start()
        thread.join()
    assert entered == [thread.ident]


def stream(block):
    with block:
        yield look()
        yield from (look() for _ in range(2))
        yield look()


@contextmanager
def wrapped(value):
    with Overrides({"key": value}):
        yield


@follows_generators
@pytest.mark.parametrize("block", [lambda: Overrides({"key": 1}), lambda: wrapped(1)], ids=["plain", "wrapped"])
def test_a_generator_has_its_block_wherever_it_is_resumed(block):
    steps = stream(block())
    assert [elsewhere(contextvars.Context().run, next, steps) for _ in range(4)] == [1] * 4
    assert next(steps, "ended") == "ended" and not request._open_scopes


@follows_generators
def test_an_async_generator_has_its_block_in_whichever_task_steps_it():
    async def steps():
        with wrapped(1):
            for _ in range(3):
                await asyncio.sleep(0)
                yield look()

    async def main(generator):
        return [await asyncio.ensure_future(anext(generator, None)) for _ in range(4)], look()

    assert asyncio.run(main(steps())) == ([1, 1, 1, None], None)


def test_a_generators_block_reaches_its_caller_as_on_stock_and_ends_when_it_is_dropped():
    steps = stream(wrapped(1))
    assert (next(steps), look()) == (1, 1)
    del steps
    assert look() is None


@follows_generators
def test_a_worker_that_stepped_a_generator_neither_sees_nor_holds_its_blocks():
    lock = Lock("it")

    def steps():
        with ExplicitBlock(lock, EXCLUSIVE, "the stream"), wrapped(1):
            yield
            with lock.hold(EXCLUSIVE, "its next step", LIMIT):
                yield look()

    generator = steps()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, generator).result(LIMIT)
        assert pool.submit(look).result(LIMIT) is None
        stranger = pool.submit(lambda: lock.acquire(EXCLUSIVE, "a stranger").release())
        wait_until(lambda: lock.queue)
        assert spawn(list, generator).result(LIMIT) == [1]
        stranger.result(LIMIT)
