import copy
import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
import transformers
from accelerate import cpu_offload, cpu_offload_with_hook
from accelerate.hooks import remove_hook_from_module
from torch import nn

import ftsafe
from ftsafe._torch.eager import TRACES_SHADOWED_ATTRIBUTES
from ftsafe.stress.models import llama_config, tiny_llama, tiny_unet, token_ids
from ftsafe.stress.scenarios._sharing import (
    describe,
    diffusion_pipeline,
    draw,
    rope_llama,
    tiny_lora,
    tiny_qwen_vl,
    word_tokenizer,
)
from support import LIMIT, NO_STALLS, elsewhere, run_python

pytestmark = [pytest.mark.every_stack, pytest.mark.usefixtures("gated"), NO_STALLS]
IDS = token_ids(0)
CPU = torch.device("cpu")


def generate(model, **options):
    return model.generate(IDS, max_new_tokens=3, do_sample=False, **options)


@pytest.mark.parametrize("build", [tiny_llama, tiny_lora])
def test_forward_and_generate_run_beside_each_other(parked, build):
    model = build()
    tokens, logits = generate(model), model(IDS).logits
    with parked(model.lm_head, lambda: generate(model)) as first:
        assert torch.equal(elsewhere(generate, model), tokens)
        assert torch.equal(elsewhere(model, IDS).logits, logits)
    assert torch.equal(first.result(), tokens)


def test_a_writer_keeps_out_inner_outer_and_config_sharing_models_only(parked, queued):
    model = tiny_llama()
    same_config, stranger = transformers.LlamaForCausalLM(model.config), tiny_llama()
    outer = transformers.LlamaForCausalLM(llama_config())
    outer.model = model.model
    with parked(model.lm_head, lambda: generate(model, assistant_early_exit=1)):
        waiting = [queued(lambda other=other: other(IDS)) for other in (model.model, outer, same_config)]
        elsewhere(stranger, IDS)
    assert all(future.result(LIMIT) for future in waiting)


def test_stateful_models_that_share_only_a_config_run_together(parked):
    model, long = rope_llama("dynamic"), token_ids(0, 40)
    other = transformers.LlamaForCausalLM(model.config)
    with parked(model.lm_head, lambda: model(long)):
        assert elsewhere(other, long)


def test_a_store_that_cannot_be_told_keeps_out_no_other_model_of_the_class(parked, queued):
    def first_of(output):
        return output

    def steer(layer, args, output):
        first_of(output)[:, -1] += 1

    model, other = tiny_llama(), tiny_llama()
    model.model.norm.register_forward_hook(steer)
    with parked(model.lm_head, lambda: model(IDS)):
        assert elsewhere(other, IDS)
        waiting = queued(lambda: model.model(IDS))
    assert waiting.result(LIMIT)


def test_an_exception_frees_the_model():
    model = rope_llama("dynamic")
    with pytest.raises(IndexError):
        model(IDS + 10_000)
    assert elsewhere(model, IDS)


def test_a_subclass_defined_later_has_its_generate_gated(parked, queued):
    class Stepping(transformers.LlamaForCausalLM):
        def generate(self, ids):
            self.prompt = ids
            self.lm_head(torch.zeros(32))
            return self.prompt

    model = Stepping(llama_config())
    with parked(model.lm_head, lambda: model.generate("first")) as first:
        second = queued(lambda: model.generate("second"))
    assert (first.result(), second.result(LIMIT)) == ("first", "second")


class Splitting(transformers.LlamaPreTrainedModel):
    """Keeps per-call state, and has another thread run its inner model."""

    def __init__(self, config):
        super().__init__(config)
        self.model = transformers.LlamaModel(config)

    def forward(self, ids, pool):
        self.last = pool.submit(self.model, ids).result(LIMIT)
        return self.last


def test_a_forward_may_hand_its_layers_to_another_thread():
    model = Splitting(llama_config())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert model(IDS, pool)
        with ftsafe.exclusive(model):
            assert model(IDS, pool)


def test_a_whole_call_handed_off_from_inside_a_call_is_let_in_while_that_waits_for_it():
    model = rope_llama("dynamic")
    with ThreadPoolExecutor(1) as pool:

        def guide(ids, scores):
            return pool.submit(model, ids).result(LIMIT).logits[:, -1]

        tokens = model.generate(IDS, max_new_tokens=1, do_sample=False, logits_processor=[guide])
    assert torch.equal(tokens, generate(model)[:, :-2])


def test_streaming_from_inside_disable_adapter():
    model, tokenizer = tiny_lora(), word_tokenizer()
    streamer = transformers.TextIteratorStreamer(tokenizer, timeout=LIMIT)
    with model.disable_adapter():
        want = tokenizer.decode(generate(model)[0])
        thread = threading.Thread(target=generate, args=[model], kwargs={"streamer": streamer})
        thread.start()
        assert "".join(streamer) == want
        thread.join()


def test_peft_forward_called_directly_takes_turns_too(parked, queued):
    model = tiny_lora()
    with parked(model.lm_head, lambda: model.forward(IDS, adapter_names=["medical"])):
        waiting = queued(lambda: model.forward(IDS).logits)
    assert torch.equal(waiting.result(LIMIT), model(IDS).logits)


def test_a_text_pipeline_serves_two_threads_at_once(parked):
    pipeline = transformers.pipeline("text-generation", tiny_llama(), tokenizer=word_tokenizer(), device="cpu")

    def ask(text):
        return pipeline(text, max_new_tokens=3, do_sample=False, return_tensors=True)

    fox, dog = ask("quick fox"), ask("a lazy dog")
    with parked(pipeline.model.lm_head, lambda: ask("quick fox")) as first:
        assert elsewhere(ask, "a lazy dog") == dog
    assert first.result() == fox


def test_diffusion_pipelines_wait_for_a_shared_scheduler_but_not_for_a_shared_unet(parked, queued):
    first = diffusion_pipeline(tiny_unet())
    own_scheduler, same_scheduler = diffusion_pipeline(first.unet), diffusion_pipeline(first.unet)
    same_scheduler.scheduler = first.scheduler
    want = draw(first, 2)
    with parked(first.unet.conv_in, lambda: draw(first, 3)):
        assert torch.equal(elsewhere(draw, own_scheduler, 2), want)
        waiting = queued(lambda: draw(same_scheduler, 2))
    assert torch.equal(waiting.result(LIMIT), want)


def test_a_copy_of_an_offloaded_module_is_gated_and_hooks_come_off(parked, queued):
    model = copy.deepcopy(cpu_offload(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), CPU))
    with parked(model[1], lambda: model(torch.ones(2))) as first:
        second = queued(lambda: model(torch.ones(2)))
    assert torch.equal(first.result(), second.result(LIMIT))
    remove_hook_from_module(model, recurse=True)
    assert model.forward.__func__ is nn.Sequential.forward


OFFLOADED_EARLIER = """
import accelerate, ftsafe, torch
from ftsafe._models.calls import models

def offloaded():
    return accelerate.cpu_offload(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()), torch.device("cpu"))

ftsafe.share(torch.nn.ReLU())(torch.ones(2))
offloaded()(torch.ones(2))
ftsafe.install()
model = offloaded()
model[1].register_forward_pre_hook(lambda *_: print([call.mode.is_read for call in models.holders][-1:]))
model(torch.ones(2))
"""


def test_offload_hooks_that_first_ran_outside_any_call_still_take_a_turn():
    done = run_python("-c", OFFLOADED_EARLIER)
    assert done.stdout.strip() == "[False]", done.stderr


def test_a_call_waits_for_weights_that_were_loaded_by_hand(queued):
    model = cpu_offload(nn.Sequential(nn.Linear(2, 2)), CPU)
    with accelerate.utils.align_module_device(model[0]):
        waiting = queued(lambda: model(torch.ones(2)))
        want = model[0].weight.sum(1) + model[0].bias
    assert torch.allclose(waiting.result(LIMIT), want)


def test_a_chained_offload_waits_for_the_model_that_it_evicts(parked, queued):
    first, hook = cpu_offload_with_hook(nn.Sequential(nn.Linear(2, 2)), torch.device("meta"))
    second, _ = cpu_offload_with_hook(nn.Linear(2, 2), CPU, prev_module_hook=hook)
    hook.offload = first.double  # stands for the move, which nothing can make from that device
    first(ones := torch.ones(2, device="meta")), first(ones)
    with parked(first[0], lambda: first(ones)):
        waiting = queued(lambda: second(torch.ones(2)))
    assert waiting.result(LIMIT).shape == (2,)


def test_the_gate_keeps_no_model_alive():
    model = tiny_llama()
    generate(model)
    with ftsafe.exclusive(model):
        pass
    gone = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert gone() is None
    finally:
        gc.enable()


def test_signatures_are_upstreams():
    assert "input_ids" in inspect.signature(tiny_lora().forward).parameters
    assert "generation_config" in inspect.signature(tiny_llama().generate).parameters
    assert "num_inference_steps" in inspect.signature(diffusion_pipeline(tiny_unet()).__call__).parameters


def test_a_generation_config_counts_by_position_too(parked, queued):
    model = tiny_llama()
    config = transformers.GenerationConfig(assistant_early_exit=1, max_new_tokens=2)
    with parked(model.lm_head, lambda: model(IDS)):
        waiting = queued(lambda: model.generate(IDS, config))
    assert waiting.result(LIMIT).shape[1] == IDS.shape[1] + 2


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rope_runs_in_parallel_within_its_context_and_stops_beyond_it(parked, queued, kind):
    model, long = rope_llama(kind), token_ids(0, 40)
    short_alone, long_alone = model(IDS).logits, rope_llama(kind)(long).logits
    with parked(model.lm_head, lambda: model(IDS)):
        assert torch.equal(elsewhere(model, IDS).logits, short_alone)
        waiting = queued(lambda: model(long))
    assert torch.equal(waiting.result(LIMIT).logits, long_alone)


def test_nllb_and_swin_run_in_parallel(parked):
    sizes = {
        f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "ffn_dim", "attention_heads")
    }
    nllb = transformers.M2M100Model(transformers.M2M100Config(vocab_size=200, d_model=8, **sizes)).eval()
    swin = transformers.SwinModel(transformers.SwinConfig(image_size=56, embed_dim=4, depths=[2, 2], num_heads=[1, 1]))
    image = torch.ones(1, 3, 56, 56)
    for model, layer, call in [
        (nllb, nllb.decoder.layer_norm, lambda: nllb(IDS, decoder_input_ids=IDS)[0]),
        (swin.eval(), swin.layernorm, lambda: swin(image)[0]),
    ]:
        assert ftsafe.takes_turns(model) == []
        want = [call(), call()][-1]  # Swin fits its windows to the image once
        with parked(layer, call):
            assert torch.equal(elsewhere(call), want)


@pytest.mark.skipif(not TRACES_SHADOWED_ATTRIBUTES, reason="with this torch it takes turns")
def test_qwen_vl_generates_in_parallel_and_leaves_its_offsets_as_on_stock(parked):
    model = tiny_qwen_vl()
    want, other = describe(model, 4), describe(model, 8)
    assert ftsafe.takes_turns(model) == []
    with parked(model.lm_head, lambda: describe(model, 4)) as first:
        assert torch.equal(elsewhere(describe, model, 8), other)
    assert torch.equal(first.result(), want)
    assert model.model.rope_deltas is vars(model.model)["rope_deltas"] is not None
    model.model.rope_deltas = None
    assert copy.deepcopy(model).model.rope_deltas is None and not hasattr(tiny_llama(), "rope_deltas")


def test_compiled_code_can_keep_the_offsets_too():
    class Offsetting(transformers.LlamaPreTrainedModel):
        def forward(self, x):
            self.rope_deltas = x + (1 if self.rope_deltas is None else self.rope_deltas)
            return self.rope_deltas * 2

    model = Offsetting(llama_config())
    model.rope_deltas = None
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert [compiled(torch.ones(1)) for _ in range(3)] == [4, 6, 8] and model.rope_deltas == 4
    assert "Offsetting stores rope_deltas in forward()" in ftsafe.takes_turns(model)
    model.rope_deltas = None
    assert compiled(torch.ones(1)) == 4
    ask = torch.compile(lambda x, other: x + getattr(other, "rope_deltas", 5), fullgraph=True, backend="eager")
    assert ask(torch.ones(1), tiny_llama()) == 6
