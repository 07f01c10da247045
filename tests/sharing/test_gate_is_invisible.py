"""What works on a stock model works on a gated one, with the same result."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import ftsafe
from ftsafe._models.calls import models
from ftsafe.stress.models import tiny_llama, token_ids
from ftsafe.stress.scenarios._sharing import rope_llama
from support import SHARING_SHIMS

pytestmark = pytest.mark.every_stack
IDS = token_ids(0)
NAMES = SHARING_SHIMS


def logits(model):
    return model(IDS, use_cache=False).logits


@pytest.fixture
def with_doors():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    with ftsafe.exclusive(model):
        return model


@pytest.fixture
def fresh_dynamo():
    yield
    torch._dynamo.reset()


def test_uninstalling_restores_the_classes():
    classes = [transformers.PreTrainedModel, transformers.GenerationMixin, transformers.PreTrainedTokenizerBase]
    tiny_llama()
    before = [dict(vars(kind)) for kind in classes]
    with ftsafe.patched(only=NAMES):
        assert [dict(vars(kind)) for kind in classes] != before
    assert [dict(vars(kind)) for kind in classes] == before


def test_plain_modules_and_forward_are_untouched():
    before = nn.Module.__call__.__code__, transformers.LlamaForCausalLM.forward
    with ftsafe.patched(only=NAMES):
        model = tiny_llama()
        assert (type(model).__call__.__code__, type(model).forward) == before
        assert model.lm_head._compiled_call_impl is None
        assert not model._compiled_call_impl, "peft would take the model for a compiled one"


def test_copies_and_files_are_as_on_stock(tmp_path):
    model = tiny_llama()
    want, pickled = logits(model), pickle.dumps(model.config)
    attributes = set(vars(model))
    with ftsafe.patched(only=NAMES), ftsafe.exclusive(model):
        model.save_pretrained(tmp_path / "saved")
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.from_pretrained(tmp_path / "saved")
        assert all(torch.equal(logits(each), want) for each in copies)
        assert set(vars(model)) == attributes
        assert b"ftsafe" not in pickle.dumps(model) + pickled


def test_a_plain_module_is_copied_without_its_doors(with_doors):
    recurrent = nn.LSTM(2, 2)  # its __getstate__ keeps the whole __dict__
    with ftsafe.exclusive(recurrent):
        assert b"ftsafe" not in pickle.dumps([with_doors, recurrent])
    twin = copy.deepcopy(with_doors)
    nn.init.zeros_(twin[0].weight), nn.init.constant_(twin[0].bias, 7)
    assert twin(torch.ones(2)).tolist() == [7, 7]
    assert with_doors._replicate_for_data_parallel()._compiled_call_impl is None


def test_checkpointed_training_gives_stock_gradients():
    def gradients():
        model = rope_llama("dynamic").train()
        model.gradient_checkpointing_enable()
        model(IDS, labels=IDS).loss.backward()
        return [weight.grad for weight in model.parameters()]

    want = gradients()
    with ftsafe.patched(only=NAMES):
        assert all(map(torch.equal, gradients(), want))


def test_distributed_data_parallel(gated, tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, alone = nn.parallel.DistributedDataParallel(tiny_llama()), tiny_llama()
        with ftsafe.exclusive(model):
            model(IDS, labels=IDS).loss.backward()
        alone(IDS, labels=IDS).loss.backward()
        assert torch.equal(model.module.lm_head.weight.grad, alone.lm_head.weight.grad)
        with pytest.raises(TypeError, match="process group"):
            ftsafe.per_thread(model)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("how", ["wrapped", "in place", "in a function"])
def test_compiling_gives_one_graph_inside_the_gate(gated, fresh_dynamo, how):
    model, claims = tiny_llama(num_hidden_layers=1), []
    want = logits(model)

    def backend(graph, _):
        return lambda *args: (claims.append(len(models.holders)), graph(*args))[1]

    if how == "wrapped":
        got = logits(torch.compile(model, fullgraph=True, backend=backend))
    elif how == "in place":
        model.compile(fullgraph=True, backend=backend)
        got = logits(model)
        assert model._compiled_call_impl
    else:
        got = torch.compile(logits, fullgraph=True, backend=backend)(model)
    assert torch.allclose(got, want, atol=1e-5)
    assert claims == [0 if how == "in a function" else 1]


def test_export(gated, fresh_dynamo):
    model = tiny_llama(num_hidden_layers=1)
    exported = torch.export.export(model, (IDS,), {"use_cache": False})
    assert torch.allclose(logits(exported.module()), logits(model), atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracing_a_plain_module_with_doors(with_doors, fresh_dynamo):
    values = torch.ones(2)
    traced = [
        torch.fx.symbolic_trace(with_doors),
        torch.compile(with_doors, fullgraph=True, backend="eager"),
        torch.export.export(with_doors, (values,), strict=True).module(),
    ]
    if hasattr(torch.jit, "trace"):
        traced += [torch.jit.trace(with_doors, values), torch.jit.script(with_doors)]
    assert all(torch.equal(each(values), with_doors(values)) for each in traced)
