"""Context managers of the program's own, restores, hooks, Accelerators and `isolated`."""

import asyncio
import contextlib
import copy
import gc
import os
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy
import pytest
import torch
from peft import LoraConfig
from torch import nn

import ftsafe
from ftsafe._settings import attributes, callers, flows, hooks
from ftsafe.stress.models import tiny_llama, token_ids
from ftsafe.stress.scenarios._sharing import ADAPTERS, tiny_lora, word_tokenizer
from support import LIMIT, NO_STALLS, elsewhere, run_program, spawn, wait_until

pytestmark = [pytest.mark.every_stack, NO_STALLS]


@pytest.fixture(autouse=True)
def tidy(shims):
    yield
    wait_until(lambda: not flows.setters)
    assert not (attributes._slots or callers._entries) and torch.get_default_dtype() is torch.float32


def crossed(block, values, look):
    """Enter two blocks on two threads, and leave the first one first. Return what they and a bystander saw."""
    steps = threading.Barrier(3, timeout=LIMIT)

    def request(number):
        for _ in range(number):
            steps.wait()
        with block(values[number]):
            for _ in range(3):
                steps.wait()
            seen = look()
        for _ in range(1 - number):
            steps.wait()
        return seen

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(request, number) for number in range(2)]
        steps.wait(), steps.wait()
        bystanders = look()
        steps.wait(), steps.wait()
        return [*(future.result(LIMIT) for future in futures), bystanders]


@contextlib.contextmanager
def dtype_by_a_generator(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class DtypeByAClass:
    def __init__(self, dtype):
        self.before, self.dtype = torch.get_default_dtype(), dtype

    def __enter__(self):
        torch.set_default_dtype(self.dtype)

    def __exit__(self, *_):
        torch.set_default_dtype(self.before)


@pytest.mark.parametrize("block", [dtype_by_a_generator, DtypeByAClass])
def test_a_context_manager_for_the_dtype_is_a_block(block):
    dtypes = [torch.float64, torch.bfloat16]
    assert crossed(block, dtypes, lambda: torch.ones(1).dtype) == [*dtypes, torch.float32]

    def fails():
        with pytest.raises(KeyError), block(torch.float64):
            raise KeyError
        return torch.ones(1).dtype

    assert elsewhere(fails) is torch.float32


def seed_all(seed):
    torch.manual_seed(seed), numpy.random.seed(seed), random.seed(seed)


def draw():
    return torch.rand(1).item(), numpy.random.rand(), random.random()


@contextlib.contextmanager
def seeded(seed):
    states = torch.get_rng_state(), numpy.random.get_state(), random.getstate()
    seed_all(seed)
    yield
    torch.set_rng_state(states[0]), numpy.random.set_state(states[1]), random.setstate(states[2])


def test_a_context_manager_for_seeds_is_a_block():
    want = [(seed_all(seed), draw())[1] for seed in (1, 2, 3)]
    following = draw()
    seed_all(3)
    assert [*crossed(seeded, (1, 2), draw), draw()] == [*want, following]


def test_datasets_temporary_seed_is_a_block():
    temp_seed, meeting = pytest.importorskip("datasets.utils.py_utils").temp_seed, threading.Barrier(2)

    def draws(seed, meet=lambda: None):
        with temp_seed(seed, set_pytorch=True):
            return [(meet(), numpy.random.rand(), torch.rand(()).item())[1:] for _ in range(3)]

    together = [spawn(draws, seed, lambda: meeting.wait(LIMIT)) for seed in (1, 2)]
    assert [each.result(LIMIT) for each in together] == [draws(1), draws(2)]


def test_what_a_context_manager_does_not_restore_after_all_stays():
    @contextlib.contextmanager
    def seeded_unless(keep):
        state = torch.get_rng_state()
        torch.manual_seed(5)
        yield
        if not keep:
            torch.set_rng_state(state)

    def request():
        with seeded_unless(keep=True):
            first = torch.rand(1).item()
        return [first, torch.rand(1).item()]

    assert elsewhere(request) == (torch.manual_seed(5), torch.rand(2).tolist())[1]


def test_a_servers_lifespan_and_dependencies_reach_its_handlers():
    fastapi = pytest.importorskip("fastapi")

    @contextlib.asynccontextmanager
    async def lifespan(app):
        before = os.environ.get("FTSAFE_TEST_OWN", "")
        os.environ["FTSAFE_TEST_OWN"] = "1"
        yield
        os.environ["FTSAFE_TEST_OWN"] = before

    def in_double():
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        yield
        torch.set_default_dtype(before)

    app = fastapi.FastAPI(lifespan=lifespan)
    look = lambda: [os.getenv("FTSAFE_TEST_OWN"), str(torch.ones(1).dtype)]  # noqa: E731
    app.get("/", dependencies=[fastapi.Depends(in_double)])(look)
    with pytest.importorskip("fastapi.testclient").TestClient(app) as client:
        assert client.get("/").json() == ["1", "torch.float64"]
    assert os.environ.pop("FTSAFE_TEST_OWN") == ""


def test_pefts_own_block_works_beside_other_threads():
    model, ids = tiny_lora(), token_ids(0)

    def without():
        model.set_adapter(ADAPTERS[1])
        with model.disable_adapter():
            return model(ids).logits

    assert torch.equal(elsewhere(without), model.unload()(ids).logits)


def test_a_copy_is_of_what_the_request_sees():
    model, tokenizer = tiny_lora(), word_tokenizer()
    with ftsafe.isolated():
        model.set_adapter(ADAPTERS[1])
        tokenizer.padding_side = "left"
        want, copies = model(token_ids(0)).logits, (copy.deepcopy(model), pickle.loads(pickle.dumps(tokenizer)))
    assert torch.equal(copies[0](token_ids(0)).logits, want) and copies[1].padding_side == "left"
    assert {name.split(".")[-2] for name, weight in model.named_parameters() if weight.requires_grad} == {ADAPTERS[0]}


@pytest.mark.filterwarnings("ignore:Adapter .* was active")
def test_an_adapter_that_is_deleted_is_no_requests_choice_any_more():
    model = tiny_lora()

    def request():
        model.set_adapter(ADAPTERS[1])
        elsewhere(model.delete_adapter, ADAPTERS[1])
        return model.active_adapter, model(token_ids(0)).logits

    name, logits = elsewhere(request)
    assert name == ADAPTERS[0] and torch.equal(logits, model(token_ids(0)).logits)


def test_scipy_draws_from_the_requests_own_stream():
    normal = pytest.importorskip("scipy.stats").norm
    assert ftsafe.isolated(1)(normal.rvs)() == (numpy.random.seed(1), normal.rvs())[1]


def test_a_context_manager_for_a_backend_flag_is_a_block():
    @contextlib.contextmanager
    def fast(precision):
        before = torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.benchmark = True
        yield
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.benchmark = before[1]

    def look():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark

    before = look()
    assert [*crossed(fast, ("high", "medium"), look), look()] == [("high", True), ("medium", True), before, before]


def test_a_context_manager_for_a_variable_is_a_block():
    @contextlib.contextmanager
    def offline(value):
        before = os.environ.get("FTSAFE_TEST_OWN")
        os.environ["FTSAFE_TEST_OWN"] = value
        yield
        os.environ.pop("FTSAFE_TEST_OWN") if before is None else os.environ.update(FTSAFE_TEST_OWN=before)

    assert crossed(offline, "11", lambda: os.getenv("FTSAFE_TEST_OWN")) == ["1", "1", None]
    assert "FTSAFE_TEST_OWN" not in os.environ


def test_a_context_manager_that_does_not_restore_sets_it_for_everyone():
    @contextlib.contextmanager
    def lifespan():
        print("it was", torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        yield

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with lifespan():
            assert elsewhere(torch.ones, 1).dtype is torch.float64
    torch.set_default_dtype(torch.float32)


def test_saves_and_restores_that_cross_leave_nothing_behind():
    tokenizer, steps = word_tokenizer(), threading.Barrier(2, timeout=LIMIT)

    def request(is_first):
        for _ in range(not is_first):
            steps.wait()
        side, dtype = tokenizer.padding_side, torch.get_default_dtype()
        tokenizer.padding_side = "left"
        torch.set_default_dtype(torch.float64)
        for _ in range(2):
            steps.wait()
        seen = tokenizer.padding_side, torch.ones(1).dtype
        tokenizer.padding_side = side
        torch.set_default_dtype(dtype)
        for _ in range(is_first):
            steps.wait()
        return seen

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(request, [True, False])) == [("left", torch.float64)] * 2
    assert tokenizer.padding_side == "right"


def test_a_handlers_workers_share_its_seed():
    async def handler(seed, both):
        await anyio.to_thread.run_sync(seed_all, seed)
        await both.wait()
        return [await anyio.to_thread.run_sync(draw), draw()]

    async def main():
        both = asyncio.Barrier(2)
        return await asyncio.gather(handler(1, both), handler(2, both))

    assert asyncio.run(main()) == [(seed_all(seed), [draw(), draw()])[1] for seed in (1, 2)]


def test_a_request_that_seeds_and_decodes_greedily_leaves_anothers_stream_alone():
    model, want = nn.Identity(), (torch.manual_seed(1), torch.rand(2).tolist())[1]

    def sampling():
        torch.manual_seed(1)
        first = torch.rand(1).item()
        elsewhere(lambda: (torch.manual_seed(2), model(0)))
        return [first, torch.rand(1).item()]

    assert elsewhere(sampling) == want


def test_a_pools_initializer_sets_for_all_of_its_tasks():
    tokenizer = word_tokenizer()
    with ThreadPoolExecutor(2, initializer=setattr, initargs=(tokenizer, "padding_side", "left")) as pool:
        assert set(pool.map(lambda _: tokenizer.padding_side, range(4))) == {"left"}
        assert not flows.setters


def test_an_open_request_does_not_keep_what_it_has_set_alive():
    def request():
        model = tiny_lora()
        model.set_adapter(ADAPTERS[1])
        gone = weakref.ref(model)
        del model
        gc.collect()
        return gone(), dict(attributes._slots)

    assert elsewhere(request) == (None, {})


def test_two_requests_train_their_own_adapters():
    model, both = tiny_lora(), threading.Barrier(2, timeout=LIMIT)

    def train(adapter):
        model.set_adapter(adapter)
        both.wait()
        weights = [weight for name, weight in model.named_parameters() if adapter in name]
        return len(torch.autograd.grad(model(token_ids(0)).logits.sum(), weights))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, ADAPTERS)) == [8, 8]


def test_requests_keep_their_own_scales_of_a_diffusion_models_adapter():
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    unet = UNet2DConditionModel(**blocks, block_out_channels=[8], norm_num_groups=2, cross_attention_dim=4)
    unet.add_adapter(LoraConfig(init_lora_weights=False, target_modules=["to_v"]), "style")

    def request(scale, meet=int):
        unet.set_adapters(["style"], [scale])
        meet()
        return unet(torch.ones(1, 4, 2, 2), 1, torch.ones(1, 1, 4)).sample.sum().item()

    alone, both = [request(0.2), request(0.9)], threading.Barrier(2, timeout=LIMIT)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(request, [0.2, 0.9], [both.wait] * 2)) == alone and alone[0] != alone[1]


@contextlib.contextmanager
def adding(layer, number):
    with layer.register_forward_hook(lambda _, __, output: output + number):
        yield


def test_requests_that_hook_from_one_line_fire_their_own_and_a_bystander_fires_both():
    layer = nn.Identity()
    assert crossed(lambda number: adding(layer, number), (1, 10), lambda: layer(0)) == [1, 10, 11]
    assert not hooks.known


def test_the_main_thread_is_such_a_request_but_its_earlier_hooks_are_for_all():
    layer, hooked, called = nn.Identity(), threading.Event(), threading.Event()

    def request():
        with adding(layer, 1):
            hooked.set(), called.wait(LIMIT)
            return layer(0)

    with adding(layer, 100):
        future = spawn(request)
        assert hooked.wait(LIMIT)
        with adding(layer, 10):
            assert layer(0) == 110
            called.set()
            assert future.result(LIMIT) == 101


def test_isolated_hooks_are_private_and_end_with_the_block_but_a_models_own_stay():
    class Hooked(nn.Identity):
        def __init__(self):
            super().__init__()
            self.register_forward_hook(lambda _, __, output: output + 1)

    with ftsafe.isolated():
        layer = Hooked()
        layer.register_forward_hook(lambda _, __, output: output + 10)
        assert (layer(0), elsewhere(layer, 0)) == (11, 1)
    assert layer(0) == 1


def test_a_librarys_lazy_hooks_outlast_an_isolated_block():
    model = tiny_llama()
    with ftsafe.isolated():
        inside = model(token_ids(0), output_hidden_states=True).hidden_states
    assert len(model(token_ids(0), output_hidden_states=True).hidden_states) == len(inside)


def test_isolated_has_its_own_environment_and_seeds():
    want = (seed_all(7), draw())[1]
    following = (seed_all(0), draw())[1]
    seed_all(0)

    @ftsafe.isolated(seed="7")
    async def request():
        os.environ["FTSAFE_TEST_OWN"] = "1"
        return draw(), await asyncio.to_thread(os.getenv, "FTSAFE_TEST_OWN"), elsewhere(os.getenv, "FTSAFE_TEST_OWN")

    assert asyncio.run(request()) == (want, "1", None)
    assert draw() == following and "FTSAFE_TEST_OWN" not in os.environ


def test_what_others_set_meanwhile_does_not_reach_an_isolated_block():
    tokenizer = word_tokenizer()
    with ftsafe.isolated():
        elsewhere(setattr, tokenizer, "padding_side", "left")
        assert tokenizer.padding_side == "right"
    assert tokenizer.padding_side == "left"


def test_isolated_and_the_older_blocks_nest():
    want = [(torch.manual_seed(seed), torch.rand(1))[1] for seed in (1, 2, 3)]
    with ftsafe.rng(1), ftsafe.default_dtype("float32"):
        with ftsafe.isolated(2):
            torch.set_default_dtype(torch.float64)
            with ftsafe.rng(0):
                torch.manual_seed(3)
                assert torch.rand(1, dtype=torch.float32) == want[2]
            assert torch.rand(1, dtype=torch.float32) == want[1] and torch.ones(1).dtype is torch.float64
        assert torch.rand(1) == want[0]


def test_an_isolated_generator_keeps_its_stream_wherever_it_is_resumed():
    want = (seed_all(1), [draw(), draw()])[1]
    steps = ftsafe.isolated(1)(lambda: (yield from (draw() for _ in range(2))))()
    assert [elsewhere(next, steps), (draw(), elsewhere(next, steps))[1]] == want
    steps.close()


def test_isolated_names_a_bad_seed_and_missing_shims():
    with pytest.raises(TypeError, match=r"isolated\(\) takes a whole number"), ftsafe.isolated(1.5):
        pass
    program = "import ftsafe\ntry: ftsafe.isolated().__enter__()\nexcept ftsafe.ShimError as error: print(error)"
    assert "import ftsafe.auto" in run_program(program)


def test_the_seeding_functions_still_pickle():
    assert all(pickle.loads(pickle.dumps(each)) is each for each in (numpy.random.seed, torch.random.manual_seed))


def test_accelerators_keep_their_precision_and_accumulation():
    program = """
        import ftsafe.auto, threading
        from concurrent.futures import ThreadPoolExecutor
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState, GradientState

        def run(precision, steps):
            accelerator = Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=steps)
            all_made.wait(60)
            return accelerator.mixed_precision, AcceleratorState().mixed_precision, GradientState().num_steps

        all_made = threading.Barrier(3)
        with ThreadPoolExecutor(3) as pool:
            print(list(pool.map(run, ["bf16", "no", "bf16"], [2, 3, 4])))
        all_made, before = threading.Barrier(1), GradientState().num_steps
        runs = [ftsafe.isolated()(run)(precision, 5) for precision in ("bf16", "no")]
        print(*runs, GradientState().num_steps == before)
    """
    assert run_program(program).splitlines() == [
        "[('bf16', 'bf16', 2), ('no', 'no', 3), ('bf16', 'bf16', 4)]",
        "('bf16', 'bf16', 5) ('no', 'no', 5) True",
    ]
