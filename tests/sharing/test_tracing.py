"""Whatever swaps a model's weights for a while holds that model alone."""

import pickle
import threading

import pytest
import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

import ftsafe
from ftsafe._models.calls import models
from support import LIMIT, spawn, wait_until

pytestmark = [pytest.mark.every_stack, pytest.mark.usefixtures("shims")]
ONES = torch.ones(2)


class Plain(nn.Module):
    def __init__(self, *config):
        super().__init__(*config)
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        while MEANWHILE:
            MEANWHILE.pop()()
        return self.layer(x)


class FromALibrary(Plain, PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self):
        super().__init__(PretrainedConfig())


MEANWHILE = []
SWAPS = {
    "export": lambda model: torch.export.export(model, (ONES,), strict=False),
    "fx": torch.fx.symbolic_trace,
    "functional_call": lambda model: torch.func.functional_call(model, {"layer.bias": ONES}, (ONES,)),
}


@pytest.mark.parametrize(("kind", "swap"), [*((FromALibrary, swap) for swap in SWAPS), (Plain, "export")])
def test_another_threads_call_waits_for_the_real_weights(kind, swap):
    model, go = kind(), threading.Event()
    want, attributes = model(ONES), set(vars(model))
    bystander = spawn(lambda: go.wait(LIMIT) and model(ONES))
    MEANWHILE.append(lambda: (go.set(), wait_until(lambda: models.queue or bystander.done())))
    SWAPS[swap](model)
    assert type(got := bystander.result(LIMIT)) is torch.Tensor and torch.equal(got, want)
    assert set(vars(model)) == attributes and torch.equal(pickle.loads(pickle.dumps(model))(ONES), want)


def test_an_export_waits_for_a_plain_modules_call_in_flight(parked):
    model = Plain()
    want = model(ONES)
    with parked(model.layer, lambda: model(ONES)) as running:
        export = spawn(SWAPS["export"], model)
        with pytest.raises(TimeoutError):
            export.result(1)
    assert torch.equal(running.result(), want) and torch.equal(export.result(LIMIT).module()(ONES), want)


def test_a_compile_inside_exclusive_and_an_export_do_not_wait_for_each_other():
    model = FromALibrary()
    with ftsafe.exclusive(model):
        export = spawn(SWAPS["export"], model)
        wait_until(lambda: models.queue)
        want = torch.compile(model, backend="eager")(ONES)
    assert torch.equal(export.result(LIMIT).module()(ONES), want)


def test_functional_call_compiles_and_maps_as_on_stock():
    model, biases = Plain(), torch.arange(4.0).view(2, 2)

    def call(bias):
        return torch.func.functional_call(model, {"layer.bias": bias}, (ONES,))

    want = model.layer.weight.sum(1) + biases
    assert torch.allclose(torch.vmap(call)(biases), want)
    assert torch.allclose(torch.compile(call, backend="eager", fullgraph=True)(biases[0]), want[0])
