"""The rule for settings, tried on each of them: who sees a value, and what is left afterwards."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy
import pytest
import torch
import transformers
from peft import LoraConfig

import ftsafe
from ftsafe._settings import attributes, flows
from ftsafe.stress.models import tiny_llama, token_ids
from ftsafe.stress.scenarios._languages import nllb_tokenizer
from ftsafe.stress.scenarios._sharing import ADAPTERS, tiny_lora, word_tokenizer
from support import LIMIT, NO_STALLS, spawn

pytestmark = [pytest.mark.every_stack, NO_STALLS]
IDS = token_ids(0)


class Setting(NamedTuple):
    set: Any
    use: Any
    values: tuple

    def alone(self, value):
        self.set(value)
        return [self.use(), self.use()]


def seed_of(seed, draw):
    return lambda folder: Setting(seed, draw, (1, 2, 3))


def attribute_of(owner, name, use, values):
    return Setting(lambda value: setattr(owner, name, value), use, values)


def language(folder):
    tokenizer = nllb_tokenizer(folder)
    return attribute_of(tokenizer, "src_lang", lambda: tokenizer("a").input_ids, ("fra_Latn", "deu_Latn", "ita_Latn"))


def side(name, **options):
    def make(folder):
        tokenizer = word_tokenizer()
        use = lambda: tokenizer("the quick fox", **options).input_ids  # noqa: E731
        return attribute_of(tokenizer, name, use, ("left", "right", "left"))

    return make


def length(folder):
    model = tiny_llama()
    model.generation_config.eos_token_id = None
    return attribute_of(model.generation_config, "max_new_tokens", lambda: model.generate(IDS).shape, (1, 2, 3))


def whole_config(folder):
    model = tiny_llama()
    configs = tuple(transformers.GenerationConfig(max_new_tokens=count) for count in (1, 2, 3))
    return attribute_of(model, "generation_config", lambda: model.generate(IDS).shape, configs)


def adapter(folder):
    model = tiny_lora()
    use = lambda: (model(IDS).logits.sum().item(), model.active_adapter)  # noqa: E731
    return Setting(model.set_adapter, use, (*ADAPTERS, ADAPTERS[0]))


def adapter_in_transformers(folder):
    model = tiny_llama()
    for name in ADAPTERS:
        model.add_adapter(LoraConfig(init_lora_weights=False, target_modules=["v_proj"]), name)
    return Setting(model.set_adapter, lambda: model(IDS).logits.sum().item(), (*ADAPTERS, ADAPTERS[0]))


def dtype(folder):
    use = lambda: (torch.nn.Linear(1, 1)(torch.ones(1)).dtype, torch.get_default_dtype())  # noqa: E731
    return Setting(torch.set_default_dtype, use, (torch.float64, torch.bfloat16, torch.float16))


SETTINGS = {
    "torch's seed": seed_of(lambda seed: torch.manual_seed(seed), lambda: torch.rand(1).item()),
    "numpy's seed": seed_of(lambda seed: numpy.random.seed(seed), lambda: numpy.random.rand()),
    "Python's seed": seed_of(random.seed, lambda: random.random()),
    "set_seed": seed_of(transformers.set_seed, lambda: (torch.randn(1).item(), numpy.random.rand(), random.random())),
    "dtype": dtype,
    "language": language,
    "padding side": side("padding_side", padding="max_length", max_length=5),
    "truncation side": side("truncation_side", truncation=True, max_length=2),
    "a generation option": length,
    "the generation config": whole_config,
    "adapter": adapter,
    "adapter in transformers": adapter_in_transformers,
}


@pytest.fixture(params=SETTINGS)
def make(request):
    yield SETTINGS[request.param]
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def setting(make, shims, tmp_path):
    yield make(tmp_path)
    assert not flows.setters and not attributes._slots


@pytest.fixture(params=["stock", "ftsafe"])
def either(request, make, tmp_path):
    with ftsafe.patched() if request.param == "ftsafe" else nullcontext():
        yield make(tmp_path)


def on_a_worker(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result(LIMIT)


@pytest.mark.parametrize("who", ["the request", "its worker"])
def test_requests_that_are_open_at_once_each_keep_their_own(setting, who):
    values, barrier = setting.values, threading.Barrier(3, timeout=LIMIT)
    alone = list(map(setting.alone, values))

    def request(value):
        setting.set(value) if who == "the request" else on_a_worker(setting.set, value)
        barrier.wait()
        first = setting.use()
        barrier.wait()
        return [first, on_a_worker(setting.use)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(request, values)) == alone


def test_so_do_the_tasks_of_a_loop_on_the_main_thread(setting):
    async def request(value, barrier):
        setting.set(value)
        await barrier.wait()
        first = setting.use()
        await barrier.wait()
        return [first, await asyncio.to_thread(setting.use)]

    async def main():
        barrier = asyncio.Barrier(3)
        return await asyncio.gather(*(request(value, barrier) for value in setting.values))

    assert list(map(setting.alone, setting.values)) == asyncio.run(main())


@pytest.mark.parametrize("who", ["the main thread", "a task that never uses it", "the request's own worker"])
def test_a_setting_for_everyone_reaches_a_request_that_had_its_own(either, who):
    first, second, _ = either.values
    want = either.alone(second)
    with ThreadPoolExecutor(1) as pool:
        used, changed = threading.Event(), threading.Event()

        def request():
            either.alone(first)
            if who == "the request's own worker":
                on_a_worker(either.set, second)
            used.set(), changed.wait(LIMIT)
            return either.use()

        future = pool.submit(request)
        assert used.wait(LIMIT)
        if who != "the request's own worker":
            either.set(second) if who == "the main thread" else on_a_worker(either.set, second)
        changed.set()
        assert [future.result(LIMIT), either.use()] == want


def test_one_flow_in_a_worker_leaves_its_setting_to_the_next(either):
    want = either.alone(either.values[1])
    either.set(either.values[0])
    assert [on_a_worker(lambda: (either.set(either.values[1]), either.use())[1]), either.use()] == want


def test_a_task_that_never_uses_its_value_does_not_replace_one_that_is_yet_to_be_used(setting):
    want, has_set, go_on = setting.alone(setting.values[0]), threading.Event(), threading.Event()

    def request():
        setting.set(setting.values[0])
        has_set.set(), go_on.wait(LIMIT)
        return [setting.use(), setting.use()]

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(request)
        assert has_set.wait(LIMIT)
        on_a_worker(setting.set, setting.values[1])
        go_on.set()
        got = future.result(LIMIT)
    assert got == want or torch.float64 in want[0]  # nothing shows whether the process's own dtype has been used


def test_threads_that_switch_under_their_own_lock_see_each_others_value(either):
    lock, steps, (first, second, _) = threading.Lock(), threading.Barrier(2, timeout=LIMIT), either.values
    want = either.alone(second)

    def earlier():
        with lock:
            either.alone(first)
        steps.wait(), steps.wait()
        with lock:
            got = either.use()
        steps.wait()
        return got

    def later():
        steps.wait()
        with lock:
            either.set(second)
            got = either.use()
        steps.wait(), steps.wait()
        return got

    with ThreadPoolExecutor(2) as pool:
        assert [each.result(LIMIT) for each in [pool.submit(earlier), pool.submit(later)]][::-1] == want


def test_inside_isolated_nobody_else_sees_it_and_nothing_is_left(setting):
    first, second, _ = setting.values
    inside, outside = setting.alone(second), setting.alone(first)
    setting.set(first)
    with ftsafe.isolated():
        setting.set(second)
        own = [setting.use()]
        others = [spawn(setting.use).result(LIMIT)]
        own.append(on_a_worker(setting.use))
    assert (own, [*others, setting.use()]) == (inside, outside)
