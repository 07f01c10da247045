"""Changes that are made beside traffic, with no block around them."""

import threading

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import ftsafe
from ftsafe._models.calls import models
from ftsafe.stress.models import tiny_llama, tiny_unet, token_ids
from ftsafe.stress.scenarios._sharing import ADAPTERS, diffusion_pipeline, draw, tiny_lora, word_tokenizer
from support import LIMIT, NO_STALLS, elsewhere, spawn, wait_until

pytestmark = [pytest.mark.every_stack, NO_STALLS, pytest.mark.usefixtures("covered")]
X, IDS = torch.ones(2), token_ids(0)


def plain():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Dropout()).eval()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(plain().state_dict()),
        lambda model: model[1].load_state_dict(nn.Linear(2, 2).state_dict(), assign=True),
        lambda model: model.to(torch.float64),
        lambda model: model.half(),
        lambda model: model.to_empty(device="cpu"),
        lambda model: model.share_memory(),
        lambda model: model[2].train(),
        lambda model: model.train(mode=True),
        lambda model: model.requires_grad_(False),
        lambda model: model.apply(lambda layer: getattr(layer, "reset_parameters", int)()),
        lambda model: prune.l1_unstructured(model[1], "weight", 0.5),
        lambda model: parametrize.register_parametrization(model[1], "weight", nn.Tanh()),
    ],
)
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_change_of_any_module_waits_for_the_call_in_flight(change, is_shared, parked, queued):
    model = plain()
    want = model(X).detach() if is_shared else model[2](model[1]._call_impl(model[0]._call_impl(X))).detach()
    with parked(model[1], lambda: model(X)) as call:
        changing = queued(lambda: change(model))
    changing.result(LIMIT)
    assert torch.equal(call.result(), want)


LORA = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (tiny_llama, lambda model: model.resize_token_embeddings(200, mean_resizing=False)),
        (tiny_llama, lambda model: model.set_attn_implementation("eager")),
        (tiny_llama, lambda model: model.lm_head.double()),
        (tiny_llama, lambda model: peft.get_peft_model(model, LORA)),
        (tiny_lora, lambda model: model.add_adapter("new", LORA)),
        (tiny_lora, lambda model: model.set_adapter(ADAPTERS[1])),
        (tiny_lora, lambda model: model.merge_adapter()),
        (tiny_lora, lambda model: model.merge_and_unload()),
        (tiny_lora, lambda model: model.delete_adapter(ADAPTERS[0])),
    ],
)
def test_a_change_of_a_librarys_model_waits(make, change, parked, queued):
    want = (model := make())(IDS).logits
    with parked(model.get_input_embeddings(), lambda: model(IDS).logits) as call:
        changing = queued(lambda: change(model))
    changing.result(LIMIT)
    assert torch.equal(call.result(), want)


def test_a_change_of_a_pipeline_waits_for_all_of_its_steps(parked, queued):
    want = draw(pipeline := diffusion_pipeline(tiny_unet()), 2)
    with parked(pipeline.unet.conv_in, lambda: draw(pipeline, 2)) as call:
        changing = queued(lambda: pipeline.to(torch.float64))
    assert torch.equal(call.result(), want) and changing.result(LIMIT).unet.dtype is torch.float64


def test_what_changes_nothing_does_not_wait(parked):
    model = plain()
    with parked(model[1], lambda: model(X)):
        assert elsewhere(lambda: model.eval().to("cpu", torch.float32).float().cpu().requires_grad_()) is model


def test_a_call_that_comes_later_waits_behind_the_change_and_sees_all_of_it(parked, queued):
    model, new = plain(), plain()
    with parked(model[1], lambda: model(X)):
        queued(lambda: model.load_state_dict(new.state_dict()))
        later = spawn(model, X)
    assert torch.equal(later.result(LIMIT), new(X))


def test_an_override_is_one_step_with_what_it_overrides(queued):
    halfway, go_on = threading.Event(), threading.Event()

    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            halfway.set(), go_on.wait(LIMIT)
            self[0].eval()

    model = Frozen(nn.Dropout(1.0))
    model[0].training = False
    changing = spawn(model.train)
    assert halfway.wait(LIMIT)
    call = queued(lambda: model(X))
    go_on.set(), changing.result(LIMIT)
    assert torch.equal(call.result(LIMIT), X)


def test_a_change_waits_for_a_replicas_call_and_for_a_shared_block(parked, queued):
    model = plain()
    replica = ftsafe.per_thread(model).get()
    with parked(replica[1], lambda: replica(X)):
        changing = queued(lambda: model.load_state_dict(plain().state_dict()))
    changing.result(LIMIT)
    with ftsafe.shared(model):
        changing = queued(model.double)
        assert model(X).dtype is torch.float32
    assert changing.result(LIMIT) is model


def test_a_change_under_the_lock_that_a_call_is_waiting_for_goes_first():
    class Locked(nn.Linear):
        lock, entered = threading.Lock(), threading.Event()

        def forward(self, x):
            self.entered.set()
            with self.lock:
                return super().forward(x)

    model, new = Locked(2, 2), nn.Linear(2, 2)
    with model.lock:
        call = spawn(model, X)
        assert model.entered.wait(LIMIT)
        model.load_state_dict(new.state_dict())
    assert torch.equal(call.result(LIMIT), new(X))


def test_a_thread_that_a_call_starts_changes_the_model_only_if_the_call_waits_for_it():
    model, threads = plain(), []

    def start(*_):
        threads.append(threading.Thread(target=model.train))
        threads[0].start()
        wait_until(lambda: models.queue)
        assert not model.training
        threads[0].join()
        assert model.training

    model[1].register_forward_pre_hook(start)
    model(X)


def test_a_wrong_argument_gets_torchs_own_error():
    with pytest.raises(ValueError, match="training mode is expected to be boolean"):
        plain().train("yes")
    with pytest.raises(TypeError, match="only accepts floating point"):
        plain().to(torch.int8)


def test_new_tokens_and_a_resize_are_one_step():
    model, tokenizer = tiny_llama(), word_tokenizer()
    tokenizer("the"), tokenizer("the")
    lease = next(each for name, each in vars(tokenizer.backend_tokenizer).items() if "lease" in name)
    with ftsafe.exclusive(model, tokenizer):
        tokenizer.add_tokens(["cat"])
        call = spawn(tokenizer, "cat")
        wait_until(lambda: lease.queue)
        assert tokenizer("cat").input_ids == [len(tokenizer) - 1]
    assert call.result(LIMIT).input_ids == [len(tokenizer) - 1]
    with ftsafe.shared(tokenizer), pytest.raises(TimeoutError):
        elsewhere(ftsafe.exclusive(tokenizer, timeout=0)(int))


def test_a_block_on_a_config_keeps_its_models_calls_out(queued):
    model = tiny_llama()
    with ftsafe.exclusive(model.config):
        call = queued(lambda: model(IDS))
    assert call.result(LIMIT).logits.shape[:2] == IDS.shape
