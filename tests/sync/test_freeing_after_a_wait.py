"""However a wait ends, the waiter's variables go when it returns. A busy service collects only every few minutes."""

import asyncio
import gc
import weakref
from contextlib import suppress

import pytest
import torch

import ftsafe
from ftsafe._sync.claims import Wait
from ftsafe._sync.waits import graph

pytestmark = [pytest.mark.every_stack, pytest.mark.timeout(60)]


@pytest.fixture(autouse=True)
def without_the_collector():
    gc.disable()
    yield
    gc.enable()


def living_waits():
    return {each.number for each in gc.get_objects() if issubclass(type(each), Wait)}


async def enter_in_a_task(block, made):
    made.append(weakref.ref(held := torch.ones(1)))
    with suppress(TimeoutError):
        async with block():
            return "granted" if held else None
    return "timeout"


async def enter_in_a_thread(block, made):
    def enter():
        made.append(weakref.ref(held := torch.ones(1)))
        with suppress(TimeoutError), block():
            return "granted" if held else None
        return "timeout"

    return await asyncio.get_running_loop().run_in_executor(None, enter)


@pytest.mark.parametrize(
    ("enter", "ending"),
    [
        (enter_in_a_task, "granted"),
        (enter_in_a_task, "timeout"),
        (enter_in_a_task, "cancelled"),
        (enter_in_a_thread, "granted"),
        (enter_in_a_thread, "timeout"),
    ],
)
def test_a_wait_keeps_nothing_alive(enter, ending):
    model, made, earlier = torch.nn.Linear(1, 1), [], living_waits()

    def block():
        return ftsafe.shared(model, timeout=0.05 if ending == "timeout" else 30)

    async def hold(is_in, may_leave):
        async with ftsafe.exclusive(model):
            is_in.set()
            await may_leave.wait()

    async def main():
        is_in, may_leave = asyncio.Event(), asyncio.Event()
        holder = asyncio.create_task(hold(is_in, may_leave))
        await is_in.wait()
        waiter = asyncio.create_task(enter(block, made))
        while not graph.waits and not waiter.done():
            await asyncio.sleep(0)
        if ending == "granted":
            may_leave.set()
        elif ending == "cancelled":
            waiter.cancel()
        await asyncio.wait([waiter])
        may_leave.set()
        await holder
        return "cancelled" if waiter.cancelled() else waiter.result()

    assert asyncio.run(main()) == ending
    assert [each() for each in made] == [None]
    assert living_waits() <= earlier
