import gc
import threading
import weakref
from functools import partial

import pytest
import torch
import transformers
from accelerate import cpu_offload, dispatch_model
from torch import nn

import ftsafe
from ftsafe.stress.models import tiny_llama, tiny_unet, token_ids
from ftsafe.stress.scenarios._sharing import WORDS, diffusion_pipeline, draw, rope_llama, tiny_lora, word_tokenizer
from support import LIMIT, elsewhere

pytestmark = pytest.mark.every_stack
IDS = token_ids(0)
ONES = torch.ones(2, 2)


def mine(original):
    return ftsafe.per_thread(original).get()


def test_weights_are_shared_and_all_else_is_the_replicas_own():
    model = tiny_llama(tie_word_embeddings=True)
    replica = mine(model)
    assert replica is mine(model) is not elsewhere(mine, model)
    assert replica.config is not model.config
    assert replica.lm_head.weight is replica.model.embed_tokens.weight
    for theirs, ours in zip(model.parameters(), replica.parameters(), strict=True):
        assert theirs is not ours and theirs.data_ptr() == ours.data_ptr()
    assert replica.model.rotary_emb.inv_freq.data_ptr() != model.model.rotary_emb.inv_freq.data_ptr()
    replica(IDS, labels=IDS).loss.backward()
    assert replica.lm_head.weight.grad is not None and model.lm_head.weight.grad is None


def test_a_replica_made_in_inference_mode_can_be_trained():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with torch.inference_mode():
        replica = mine(model)
    replica(ONES).sum().backward()
    assert (replica[1].num_batches_tracked, model[1].num_batches_tracked) == (1, 0)


def offloaded():
    return cpu_offload(tiny_llama(), torch.device("cpu"))


def dispatched():
    return dispatch_model(tiny_llama(), {"": "cpu"}, force_hooks=True)


@pytest.mark.parametrize("build", [partial(rope_llama, "longrope"), offloaded, dispatched, tiny_lora])
def test_replicas_run_together_where_the_original_takes_turns(gated, parked, build):
    model = build()
    options = {"adapter_names": ["medical"]} if build is tiny_lora else {}
    want = model(IDS, **options).logits
    elsewhere(mine, model)
    replica = mine(model)
    with parked(replica.lm_head, lambda: replica(token_ids(1, 40), **options)):
        assert torch.equal(elsewhere(lambda: mine(model)(IDS, **options).logits), want)


def test_pipelines_get_their_own_scheduler_model_and_tokenizer(gated, parked):
    images = diffusion_pipeline(tiny_unet())
    want, replica = draw(images, 2), mine(images)
    with parked(replica.unet.conv_in, lambda: draw(replica, 3)):
        assert torch.equal(elsewhere(lambda: draw(mine(images), 2)), want)
    text = transformers.pipeline("feature-extraction", tiny_llama().model, tokenizer=word_tokenizer(), device="cpu")
    assert mine(text).tokenizer is not text.tokenizer and mine(text).model is not text.model
    assert mine(text)(WORDS) == text(WORDS)


def test_a_tokenizer_gets_its_own_settings():
    tokenizer = word_tokenizer()
    mine(tokenizer).padding_side = "left"
    assert (mine(tokenizer).padding_side, elsewhere(mine, tokenizer).padding_side) == ("left", "right")


def test_a_replica_goes_with_its_thread_or_its_original():
    model, made = tiny_llama(), []
    thread = threading.Thread(target=lambda: made.append(weakref.ref(mine(model))))
    thread.start()
    thread.join()
    made.append(weakref.ref(mine(model)))
    gc.collect()
    assert made[0]() is None and made[1]() is not None
    model = None
    gc.collect()
    assert made[1]() is None


def test_hooks_report_to_their_own_collectors_and_locks_are_shared():
    class Collector(list):
        def note(self, module, *_):
            self.append(module)

    model, by_method, by_partial = nn.Linear(2, 2), Collector(), Collector()
    model.lock = threading.Lock()
    model.register_forward_hook(by_method.note)
    model.register_forward_hook(partial(Collector.note, by_partial))
    plain_list = []
    model.register_forward_hook(partial(lambda log, module, *_: log.append(module), plain_list))
    mine(model)(ONES)
    assert by_method == by_partial == plain_list == [mine(model)]
    assert mine(model).lock is model.lock


def test_parametrized_recurrent_and_compiled_modules():
    for model in (nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.LSTM(2, 2)):
        assert torch.equal(mine(model)(ONES)[0], model(ONES)[0])
    compiled = torch.compile(nn.Linear(2, 2), backend="eager")
    assert mine(compiled)._orig_mod is not compiled._orig_mod


def test_exclusive_keeps_replicas_out_and_they_see_new_weights(parked, queued):
    model = nn.Linear(2, 2)
    replica = mine(model)
    with ftsafe.exclusive(model):
        waiting = queued(lambda: replica(ONES))
        model.load_state_dict({"weight": torch.zeros(2, 2), "bias": torch.ones(2)})
    assert torch.equal(waiting.result(LIMIT), ONES)
    assert mine(model) is replica


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.double,
        nn.Module.eval,
        lambda model: model.append(nn.ReLU()),
        lambda model: model[0].running_mean.add_(1),
    ],
)
def test_a_replica_is_renewed_after_a_change_that_it_could_not_see(change):
    model = nn.Sequential(nn.BatchNorm1d(2))
    old = mine(model)
    with ftsafe.exclusive(model):
        assert mine(model) is old
        change(model)
    assert mine(model) is not old
    assert str(mine(model).state_dict()) == str(model.state_dict())


def closure_forward():
    model = nn.Linear(2, 2)
    forward = model.forward
    model.forward = lambda values: 2 * forward(values)
    return model


def holding_a_generator():
    model = nn.Linear(2, 2)
    model.batches = (number for number in range(3))
    return model


class Rescaling(nn.Linear):
    def forward(self, values):
        self.weight.data.mul_(2)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (closure_forward, "Linear.forward is a closure over the original"),
        (lambda: nn.LazyLinear(2), "lazy parameters; call it once first"),
        (holding_a_generator, "cannot pickle 'generator'"),
        (lambda: Rescaling(2, 2), "changes weight.data in place"),
        (dict, "module, pipeline or tokenizer, not dict"),
    ],
)
def test_what_cannot_be_replicated_is_refused_with_the_reason(build, reason):
    with pytest.raises(TypeError, match=reason):
        mine(build())


class Tracker:
    def __init__(self):
        self.layer, self.seen = nn.Linear(2, 2), []

    def step(self, value):
        self.seen.append(value)
        return list(self.seen)


def test_a_plain_object_keeps_its_own_state_on_each_thread_and_is_renewed_by_exclusive():
    tracker = ftsafe.share(Tracker())
    assert [mine(tracker).step(1), elsewhere(lambda: mine(tracker).step(2)), mine(tracker).step(3)] == [
        [1],
        [2],
        [1, 3],
    ]
    assert tracker.seen == [] and mine(tracker).layer.weight.data_ptr() == tracker.layer.weight.data_ptr()
    with ftsafe.exclusive(tracker):
        tracker.seen = [0]
    assert mine(tracker).step(4) == [0, 4]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.last = nn.Linear(2, 2), torch.zeros(2, 2)

    def forward(self, values):
        self.last = self.layer(values + self.last)
        return self.last


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("hold", [lambda scripted: scripted, nn.Sequential], ids=["alone", "as a layer"])
@torch.no_grad()
def test_torchscript_takes_turns_if_it_stores_and_is_replicated_over_the_same_weights(hold):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    assert ftsafe.takes_turns(ftsafe.share(hold(torch.jit.script(nn.Linear(2, 2))))) == []
    model = ftsafe.share(hold(torch.jit.script(Recurrent())))
    assert ftsafe.takes_turns(model) == ["TorchScript code stores last"]
    first, second = mine(model)(ONES), mine(model)(ONES)
    assert torch.equal(elsewhere(lambda: mine(model)(ONES)), first) and not torch.equal(first, second)
    assert torch.equal(model(ONES), first)
    assert next(mine(model).parameters()).data_ptr() == next(model.parameters()).data_ptr()
