import functools

import pytest
import torch
import transformers
from torch import nn

import ftsafe
from ftsafe._code.reach import uses
from ftsafe.stress.models import tiny_llama, tiny_unet
from ftsafe.stress.scenarios._sharing import diffusion_pipeline, rope_llama, tiny_lora

pytestmark = pytest.mark.every_stack


def remember(value, module):
    module.kept = value


def counting(forward):
    def wrapper(self, *args):
        self.kept += 1
        return forward(self, *args)

    return wrapper


class Child(nn.Module):
    def prime(self):
        self.kept = 1


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = Child()

    def reset(self):
        self.kept = None

    @property
    def lazy(self):
        self.kept = 1


class Storing(Base):
    def forward(self, x):
        self.kept = x


def reasons(model):
    return ftsafe.takes_turns(ftsafe.share(model))


def module_with(body, base=Base, decorator=""):
    """The class has no source file, like one typed into a REPL."""
    namespace = {"Base": base, "torch": torch, "remember": remember, "counting": counting, "functools": functools}
    lines = "".join(f"  {line}\n" for line in body.split(";"))
    exec(f"class Made(Base):\n {decorator}\n def forward(self, x, **kw):\n{lines}", namespace)
    return namespace["Made"]()


@pytest.mark.parametrize(
    "body",
    [
        "self.kept = x",
        "self.kept += 1",
        "self.kept, y = x",
        "y = self.kept = x if x else None",
        "del self.kept",
        "self.config.kept = x",
        "self.kept[x.shape[0] + 1] = x",
        "self.kept[:, 1:3] = x",
        "self.kept[x] += 1",
        "self.kept.append(x)",
        "self.kept.copy_(x)",
        "getattr(self, 'kept').mul_(2)",
        "self.register_buffer('kept', x, persistent=False)",
        "setattr(self, 'kept', x)",
        "config = self.config;config.kept = x",
        "for layer in self.layers:; layer.kept = x",
        "for i, layer in enumerate(self.layers):; layer.kept = x",
        "self.layers[0].kept = x",
        "self.reset()",
        "return self.lazy",
        "self.child.prime()",
        "remember(x, self)",
        "remember(x, self, **kw)",
        "def inner():; self.kept = x;return inner()",
        "try:; x();finally:; self.kept = None",
        "with torch.no_grad():; self.kept = x",
        "total = self.kept;total *= 2",
        "torch.mul(x, x, out=self.kept)",
        "for layer, y in zip(self.layers, x):; layer.kept = y",
    ],
)
def test_every_way_of_storing_is_found(body):
    [reason] = reasons(module_with(body))
    assert "kept" in reason


@pytest.mark.parametrize(
    "body",
    [
        "return self.child(x) + self.weight.to(x.device)",
        "x.kept = self.weight",
        "x[self.index] = self.weight",
        "kw.update(self.defaults)",
        "y = self.child(x);y.mul_(2)",
        "y = self.sizes;y = list(y);y.append(1)",
        "y = [self.a, self.b];y.append(x)",
        "x += self.weight",
        "remember(self, x)",
        "if self.config.reset:; return x",
    ],
)
def test_reading_is_not_storing(body):
    assert reasons(module_with(body)) == []


def test_decorators_and_base_classes_are_followed():
    assert reasons(module_with("return x", decorator="@counting"))
    assert reasons(module_with("self.kept = x", decorator="@torch.no_grad()"))
    assert reasons(module_with("return super().forward(x)", base=Storing))
    assert not reasons(module_with("return x", base=Storing))


def test_a_layer_added_later_counts():
    model = nn.Sequential(nn.LSTM(2, 2), nn.BatchNorm1d(2))
    assert not reasons(model)
    assert reasons(model.append(Storing())) == ["Storing stores kept in forward()"]


@pytest.mark.parametrize(
    "name",
    [
        "GPT2LMHeadModel",
        "BertForSequenceClassification",
        "T5ForConditionalGeneration",
        "CLIPModel",
        "ViTModel",
        "WhisperForConditionalGeneration",
        "Qwen3ForCausalLM",
        "MixtralForCausalLM",
        "Gemma3ForCausalLM",
    ],
)
def test_common_architectures_run_together(gated, name):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        model = kind(kind.config_class(num_hidden_layers=1))
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")
    assert ftsafe.takes_turns(model) == []


def test_the_decoding_loop_is_followed(gated):
    class Counting(transformers.LlamaForCausalLM):
        def _sample(self, *args, **kwargs):
            self.steps = 0

    assert ftsafe.takes_turns(Counting(tiny_llama().config)) == ["Counting stores steps in _sample()"]


def test_experts_take_turns_only_where_generate_switches_their_kernel(gated):
    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    assert ftsafe.takes_turns(model) == []
    switches = "grouped_mm" in getattr(model, "get_experts_implementation", dict)().values()
    assert bool(ftsafe.takes_turns(model.to("meta"))) == (switches and hasattr(model, "_optimize_model_for_decode"))


def test_settings_and_options_decide(gated):
    plain, lora = tiny_llama(), tiny_lora()
    assert ftsafe.takes_turns(plain) == ftsafe.takes_turns(lora) == ftsafe.takes_turns(tiny_unet()) == []
    assert ftsafe.takes_turns(rope_llama("dynamic")) == ftsafe.takes_turns(rope_llama("longrope")) == []
    assert "num_hidden_layers" in ftsafe.takes_turns(plain, assistant_early_exit=1)[0]
    assert "LoraModel" in ftsafe.takes_turns(lora, adapter_names=["legal"])[0]
    assert "LoRA" in ftsafe.takes_turns(tiny_unet(), cross_attention_kwargs={"scale": 0.5})[0]
    is_old = transformers.__version__.startswith("4.")
    assert bool(ftsafe.takes_turns(plain, output_hidden_states=True)) == is_old
    assert bool(ftsafe.takes_turns(plain, cache_implementation="static")) == is_old
    assert bool(ftsafe.takes_turns(plain, is_causal=False)) != is_old


def test_a_diffusion_pipeline_takes_turns(gated):
    assert "DDPMPipeline stores" in ftsafe.takes_turns(diffusion_pipeline(tiny_unet()))[0]


def test_reasons_that_nothing_enforces_come_with_a_warning():
    with pytest.warns(ftsafe.FtsafeWarning, match=r"nothing makes them. Give it to ftsafe.share\(\)"):
        assert ftsafe.takes_turns(Storing()) == ["Storing stores kept in forward()"]


def test_a_loop_inside_an_expression_does_not_hide_its_store():
    """Each Python keeps a loop on the interpreter's stack in its own way."""

    def forward(self, rows):
        self.seen.append([row for row in rows if row])
        for layer in self.layers:
            layer.last = True

    code = forward.__code__
    assert uses(code, "self").stores == {("seen",), ("layers", "last")}
