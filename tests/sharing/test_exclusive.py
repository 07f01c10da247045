import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ftsafe
from ftsafe._models.calls import models
from ftsafe.stress.models import tiny_llama, tiny_unet, token_ids
from ftsafe.stress.scenarios._sharing import diffusion_pipeline, tiny_lora
from support import LIMIT, elsewhere, spawn

pytestmark = pytest.mark.every_stack
ONES = torch.ones(2)


def plain():
    return nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))


def enter_and_leave(*models, **options):
    with ftsafe.exclusive(*models, **options):
        return True


def test_calls_of_a_plain_module_and_its_layers_wait_without_any_shim(queued):
    model = plain()
    with ftsafe.exclusive(model):
        model.double()
        waiting = [queued(lambda: model(ONES)), queued(lambda: model[1](ONES))]
        assert model(ONES.double()).dtype == torch.float64
        model.float()
    assert [future.result(LIMIT).dtype for future in waiting] == [torch.float32] * 2


@pytest.mark.parametrize("was_used_before", [False, True])
@pytest.mark.parametrize("called", [lambda model: model, lambda model: model[0]], ids=["whole", "layer"])
def test_a_call_in_flight_ends_first(parked, was_used_before, called):
    model = plain()
    assert not was_used_before or enter_and_leave(model)
    with parked(model[0], lambda: called(model)(ONES)):
        with pytest.raises(TimeoutError, match=r"waited 0\.05 s"):
            enter_and_leave(model, timeout=0.05)
        patient = spawn(enter_and_leave, model)
    assert patient.result(LIMIT)


def test_a_call_that_raised_or_a_compiled_module_is_not_taken_for_one_in_flight():
    failed, compiled = plain(), plain()
    with pytest.raises(RuntimeError) as kept:
        failed(torch.ones(3))
    compiled.compile(backend="eager")
    assert enter_and_leave(failed, compiled, timeout=5)
    assert kept.tb is not None


@pytest.mark.parametrize("was_used_before", [False, True])
def test_a_hook_may_ask_for_the_module_that_it_is_in(was_used_before):
    model, entered = plain(), []
    assert not was_used_before or enter_and_leave(model)
    model[0].register_forward_hook(lambda *_: entered.append(enter_and_leave(model, timeout=5)))
    model(ONES)
    assert entered == [True]


def test_only_carry_lends_the_block():
    model = plain()
    with ThreadPoolExecutor(2) as pool:
        with ftsafe.exclusive(model), ftsafe.exclusive(model[0]):
            assert pool.submit(ftsafe.carry(model), ONES).result(LIMIT).shape == (2,)
            stranger = pool.submit(model, ONES)
            with pytest.raises(TimeoutError):
                stranger.result(0.1)
        assert stranger.result(LIMIT).shape == (2,)


def test_an_exception_ends_the_block():
    model = plain()
    with pytest.raises(KeyError), ftsafe.exclusive(model):
        raise KeyError
    assert elsewhere(model, ONES).shape == (2,)


def test_a_whole_generate_ends_first(gated, parked, queued):
    model = tiny_llama()
    want = model.generate(token_ids(0), max_new_tokens=4)

    def wipe():
        with ftsafe.exclusive(model):
            nn.init.zeros_(model.lm_head.weight)

    with parked(model.lm_head, lambda: model.generate(token_ids(0), max_new_tokens=4)) as running:
        wiping = queued(wipe)
    wiping.result(LIMIT)
    assert torch.equal(running.result(), want)


def test_set_adapter_and_a_call_are_one_step(gated):
    model, start = tiny_lora(), threading.Barrier(2)

    def answer(name):
        with ftsafe.exclusive(model):
            model.set_adapter(name)
            return model(token_ids(0)).logits

    def serve(name, want):
        start.wait(LIMIT)
        return all(torch.equal(answer(name), want) for _ in range(10))

    wanted = {name: answer(name) for name in ("legal", "medical")}
    assert all(future.result(LIMIT) for future in [spawn(serve, *item) for item in wanted.items()])


def test_a_call_that_waited_sees_that_the_block_made_its_model_stateful(gated, queued):
    class Counting(nn.Identity):
        def forward(self, values):
            self.last = values
            is_alone.append(
                all(claim.mode.writes for claim in list(models.holders) if claim.thread == threading.get_ident())
            )
            return values

    model, is_alone = tiny_llama(), []
    with ftsafe.exclusive(model):
        waiting = [queued(lambda: model(token_ids(0))) for _ in range(2)]
        model.model.norm = Counting()
    assert all(future.result(LIMIT) for future in waiting)
    assert is_alone == [True, True]


def test_a_pipeline_is_held_with_its_models(gated, queued):
    pipeline = diffusion_pipeline(tiny_unet())
    with ftsafe.exclusive(pipeline):
        waiting = queued(lambda: pipeline.unet(torch.zeros(1, 3, 8, 8), 1))
    assert waiting.result(LIMIT)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="module or a pipeline, not str"):
        ftsafe.exclusive("gpt2")
    with pytest.raises(ValueError, match="number of seconds, not -1"):
        ftsafe.exclusive(plain(), timeout=-1)
