"""`exclusive` and `shared` on event loops."""

import asyncio
import gc
import threading
import weakref

import anyio
import pytest
import torch
from torch import nn

import ftsafe
from ftsafe._models.calls import models
from ftsafe._sync.waits import graph
from ftsafe.stress.models import tiny_llama, token_ids
from ftsafe.stress.scenarios._sharing import rope_llama, tiny_lora
from support import LIMIT, elsewhere, spawn, wait_until

pytestmark = [pytest.mark.usefixtures("shims"), pytest.mark.filterwarnings("error::ftsafe.FtsafeWarning")]
on_both_loops = pytest.mark.parametrize("backend", ["asyncio", "trio"])
IDS = token_ids(0)


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", "inf")
    yield
    wait_until(lambda: not models.holders and not models.queue and not graph.waits)


async def until(condition):
    with anyio.fail_after(LIMIT):
        while not condition():
            await anyio.sleep(0.001)


def call_in_flight(model, layer):
    """Return the event that lets another thread's call of `model` end."""
    inside, go_on = threading.Event(), threading.Event()
    hook = layer.register_forward_pre_hook(lambda *_: (hook.remove(), inside.set(), go_on.wait(LIMIT))[0])
    spawn(model, IDS)
    assert inside.wait(LIMIT)
    return go_on


@on_both_loops
@pytest.mark.parametrize("build", [tiny_llama, lambda: nn.Sequential(nn.Identity())], ids=["library", "plain"])
def test_the_loop_runs_while_a_swap_waits(backend, build):
    model, order = build(), []
    go_on = call_in_flight(model, list(model.children())[-1])

    async def swap():
        async with ftsafe.exclusive(model):
            order.append("swap")
            await anyio.to_thread.run_sync(model, IDS)

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(swap)
            await until(lambda: graph.waits)
            order.append("other task")
            go_on.set()

    anyio.run(main, backend=backend)
    assert order == ["other task", "swap"]


@on_both_loops
def test_a_swap_that_is_cancelled_or_times_out_frees_the_calls_behind_it(backend):
    model = tiny_llama()
    go_on = call_in_flight(model, model.lm_head)

    async def main():
        with anyio.move_on_after(0.05) as cancelled:
            async with ftsafe.exclusive(model):
                pytest.fail("it got in")
        with pytest.raises(TimeoutError, match=r"waited 0\.05 s"):
            async with ftsafe.exclusive(model, timeout=0.05):
                pytest.fail("it got in")
        return cancelled.cancelled_caught

    assert anyio.run(main, backend=backend) and elsewhere(model, IDS)
    go_on.set()


def test_a_call_on_the_loop_goes_before_a_swap_that_has_not_begun():
    model, order = tiny_llama(), []
    go_on = call_in_flight(model, model.lm_head)

    async def swap():
        async with ftsafe.exclusive(model):
            order.append("swap")

    async def main():
        task = asyncio.create_task(swap())
        await until(lambda: graph.waits)
        spawn(lambda: (wait_until(lambda: len(models.queue) == 2), go_on.set()))
        order.append(model(IDS) and "call")
        await task

    asyncio.run(main())
    assert order == ["call", "swap"]


@on_both_loops
def test_tasks_take_turns_and_those_that_cross_get_an_error(backend):
    first, second, inside, errors = nn.Identity(), nn.Identity(), [], []

    async def cross(outer, inner):
        try:
            async with ftsafe.exclusive(outer):
                inside.append(outer)
                await until(lambda: len(inside) == 2)
                async with ftsafe.exclusive(inner):
                    await anyio.sleep(0)
        except ftsafe.DeadlockError as error:
            errors.append(str(error))

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cross, first, second)
            tasks.start_soon(cross, second, first)

    anyio.run(main, backend=backend)
    assert len(errors) == 1 and errors[0].count("in cross") == 2


def test_shared_keeps_out_a_swap_even_from_a_task_that_it_started_and_lets_calls_in():
    model = tiny_llama()

    async def swap():
        async with ftsafe.exclusive(model.model):
            nn.init.zeros_(model.model.norm.weight)

    async def main():
        async with ftsafe.shared(model):
            first = await asyncio.to_thread(model, IDS)
            assert elsewhere(model, IDS)
            task = asyncio.create_task(swap())
            await until(lambda: models.queue)
            [second] = await asyncio.gather(asyncio.to_thread(model, IDS))
        await task
        return first.logits, second.logits, model(IDS).logits

    first, second, after = asyncio.run(main())
    assert torch.equal(first, second) and not after.any()


@pytest.mark.every_stack
def test_calls_that_write_take_turns_inside_two_shared_blocks_and_the_owner_may_swap():
    model, both_inside = rope_llama("dynamic"), threading.Barrier(2)
    want = model(IDS).logits

    def request():
        with ftsafe.shared(model):
            both_inside.wait(LIMIT)
            logits = model(IDS).logits
            both_inside.wait(LIMIT)
            return logits

    assert all(torch.equal(each.result(LIMIT), want) for each in [spawn(request), spawn(request)])
    with ftsafe.shared(model), ftsafe.exclusive(model, timeout=LIMIT):
        assert torch.equal(model(IDS).logits, want)


@pytest.mark.every_stack
def test_two_tasks_leave_disable_adapter_in_the_order_that_they_came():
    model = tiny_lora()
    adapted = model(IDS).logits
    with model.disable_adapter():
        base = model(IDS).logits

    async def request():
        with model.disable_adapter():
            await asyncio.sleep(0)
            return model(IDS).logits

    async def main():
        return await asyncio.gather(request(), request())

    with pytest.warns(ftsafe.FtsafeWarning, match="across an await"):
        results = asyncio.run(main())
    assert all(torch.equal(each, base) for each in results) and torch.equal(model(IDS).logits, adapted)


def test_encode_calls_run_together_again_after_a_swap(tmp_path):
    from sentence_transformers import SentenceTransformer

    from ftsafe.stress.scenarios._sharing import word_tokenizer

    tiny_llama().model.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    model, both_inside = SentenceTransformer(str(tmp_path), device="cpu"), threading.Barrier(2)
    with ftsafe.exclusive(model):
        want = model.encode("quick fox").tolist()
    model[1].register_forward_pre_hook(lambda *_: both_inside.wait(LIMIT) * 0 or None)
    assert [each.result(LIMIT).tolist() for each in [spawn(model.encode, "quick fox") for _ in "ab"]] == [want] * 2


def test_a_finished_request_is_freed_without_the_garbage_collector():
    """Free-threaded Python collects so seldom that a cycle for each request looks like a leak."""
    model = nn.Linear(2, 2)

    async def request():
        async with ftsafe.shared(model), (seeded := ftsafe.rng(0)):
            return weakref.ref(seeded), weakref.ref(asyncio.current_task())

    async def main():
        references = await asyncio.create_task(request())
        await asyncio.sleep(0)
        return [reference() for reference in references]

    gc.disable()
    try:
        assert asyncio.run(main()) == [None, None]
    finally:
        gc.enable()
