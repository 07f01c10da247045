"""`rng` and `default_dtype` wherever a request goes, and Python's and numpy's generators inside `rng`."""

import asyncio
import contextvars
import gc
import inspect
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import shuffle

import anyio
import numpy
import pytest
import torch
from numpy.random import rand as numpy_rand
from transformers import set_seed

import ftsafe
from ftsafe._sync import request
from support import LIMIT, elsewhere, run_program, wait_until

pytestmark = pytest.mark.every_stack


def draw():
    return torch.rand(1).item()


def alone(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=generator).item() for _ in range(count)]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_tasks_keep_their_streams_and_dtypes_across_awaits_and_in_workers(backend):
    pytest.importorskip(backend)
    got, plain = {}, []

    async def task(seed, steps):
        got[seed] = []
        with ftsafe.rng(seed):
            for _ in range(steps):
                got[seed] += [draw(), await anyio.to_thread.run_sync(draw)]
        with ftsafe.default_dtype("float64"):
            assert (await anyio.to_thread.run_sync(torch.ones, 1)).dtype == torch.float64

    async def bystander():
        for _ in range(8):
            plain.extend([draw(), await anyio.to_thread.run_sync(draw)])

    async def main():
        async with anyio.create_task_group() as tasks:
            for arguments in [(task, 1, 1), (task, 2, 5), (bystander,)]:
                tasks.start_soon(*arguments)

    torch.manual_seed(9)
    anyio.run(main, backend=backend)
    assert got == {1: alone(1, 2), 2: alone(2, 10)} and plain == alone(9, 16)


def test_a_generators_stream_is_its_own_on_any_thread_and_in_its_cleanup():
    last = []

    def numbers():
        with ftsafe.rng(1):
            try:
                while True:
                    yield draw()
            finally:
                last.append(draw())

    torch.manual_seed(9)
    steps = numbers()
    got = [next(steps), draw(), elsewhere(contextvars.Context().run, next, steps), draw(), next(steps)]
    elsewhere(steps.close)
    assert (got[::2] + last, got[1::2]) == (alone(1, 4), alone(9, 2))


def test_a_step_under_inference_mode_does_not_lose_the_stream():
    @torch.inference_mode()
    def numbers():
        with ftsafe.rng(1):
            for _ in range(3):
                yield draw()

    assert list(numbers()) == alone(1, 3)


@pytest.fixture
def seeded():
    with ftsafe.rng(4):
        yield


def test_a_fixtures_block_reaches_the_test(seeded):
    assert [draw()] == alone(4, 1)


def test_a_block_decorates_every_kind_of_function_and_keeps_its_kind():
    @ftsafe.rng(1)
    def plain(count=2):
        return [draw() for _ in range(count)]

    @ftsafe.rng(1)
    def generator():
        sent = yield draw()
        with suppress(KeyError):
            yield sent
        return draw()

    @ftsafe.rng(1)
    async def coroutine():
        return [draw(), await asyncio.to_thread(draw)]

    @ftsafe.rng(1)
    async def async_generator():
        sent = yield draw()
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        yield sent and draw()

    async def step_through(steps):
        got = [await anext(steps), draw(), await steps.asend(True)]
        await steps.aclose()
        return got[::2]

    steps = generator()
    first, _, echo = next(steps), draw(), steps.send("echo")
    with pytest.raises(StopIteration) as end:
        steps.throw(KeyError())
    results = [plain(), plain(), [first, end.value.value], asyncio.run(coroutine())]
    assert [*results, asyncio.run(step_through(async_generator()))] == [alone(1, 2)] * 5 and echo == "echo"
    assert inspect.isgeneratorfunction(generator) and inspect.iscoroutinefunction(coroutine)
    assert inspect.isasyncgenfunction(async_generator) and "count" in inspect.signature(plain).parameters


def test_a_block_that_another_request_closes_leaves_that_ones_own_alone():
    block = ftsafe.rng(1)
    (opener := contextvars.Context()).run(block.__enter__)
    with ftsafe.rng(2):
        got = [draw()]
        block.__exit__(None, None, None)
        got.append(draw())
    torch.manual_seed(9)
    assert (got, [opener.run(draw)]) == (alone(2, 2), alone(9, 1))


def test_work_keeps_the_stream_after_the_block_and_nothing_is_left_when_it_ends_or_is_cancelled():
    go_on, got, before = threading.Event(), [], set(request._open_scopes)
    with ThreadPoolExecutor(1) as pool:
        with ftsafe.rng(1):
            (thread := threading.Thread(target=lambda: go_on.wait(LIMIT) and got.append(draw()))).start()
        with ftsafe.rng(2):
            task, cancelled = pool.submit(lambda: go_on.wait(LIMIT) and draw()), pool.submit(draw)
        torch.manual_seed(9)
        assert cancelled.cancel() and [draw()] == alone(9, 1)
        go_on.set()
        thread.join()
        assert [*got, task.result(LIMIT), pool.submit(draw).result(LIMIT)] == [
            *alone(1, 1),
            *alone(2, 1),
            alone(9, 2)[1],
        ]
    wait_until(lambda: gc.collect() >= 0 and set(request._open_scopes) <= before)


def host_draws():
    shuffle(cards := list(range(9)))
    from_scipys_place = numpy.random.mtrand._rand.rand()
    return (
        random.random(),
        random.gauss(),
        cards,
        numpy.random.randn(),
        numpy_rand(),
        numpy.random.ranf(),
        from_scipys_place,
    )


def test_set_seed_is_private_under_every_name_and_disturbs_nobody():
    set_seed(1)
    want = [host_draws(), host_draws()]
    set_seed(9)
    outside, functions = [host_draws(), host_draws()], (random.random, shuffle, numpy.random.seed)
    set_seed(9)
    with ftsafe.rng(0):
        set_seed(1)
        got, beside, states = [host_draws()], elsewhere(host_draws), (random.getstate(), numpy.random.get_state())
        host_draws()
        random.setstate(states[0]), numpy.random.set_state(states[1])
        got.append(host_draws())
    assert (got, [beside, host_draws()]) == (want, outside)
    assert (random.random, shuffle, numpy.random.seed) == functions


def test_a_block_that_does_not_seed_them_draws_from_the_shared_ones():
    set_seed(9)
    want = [host_draws(), host_draws()]
    set_seed(9)
    with ftsafe.rng(0):
        first = host_draws()
    assert [first, host_draws()] == want


@pytest.mark.slow
def test_dynamo_can_be_imported_and_used_inside_the_blocks():
    run_program("""
        import random, ftsafe, torch
        with ftsafe.rng(0), ftsafe.default_dtype("float64"):
            random.seed(1)
            assert torch.compile(lambda x: x + 1, backend="eager")(torch.zeros(1)).dtype == torch.float64
            assert random.random() == random.Random(1).random()
        random.seed(2)
        is_whole = torch.__version__ >= "2.16"  # earlier ones break the graph there on stock too
        assert torch.compile(lambda x: x + random.random(), backend="eager", fullgraph=is_whole)(torch.zeros(1)) > 0
    """)
