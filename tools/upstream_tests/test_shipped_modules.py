"""The tests of torch's layers that its wheel ships without a driver: values, gradients, copies and pickles."""

import pytest
import torch
from torch.testing._internal import common_nn

CASES = [
    common_nn.NewModuleTest(**{"constructor": getattr(torch.nn, options.get("module_name", ""), None), **options})
    for options in [*common_nn.module_tests, *common_nn.get_new_module_tests()]
]


class Driver(common_nn.NNTestCase):
    __test__ = False

    def _forward(self, module, inputs):
        with torch.random.fork_rng(devices=[]):  # a test calls dropout several times, and expects one mask
            return module(*inputs) if isinstance(inputs, tuple) else module(inputs)

    def _backward(self, module, inputs, output, grad_output, create_graph=False):
        output.backward(grad_output, retain_graph=True, create_graph=create_graph)
        return tuple(each.grad for each in inputs) if isinstance(inputs, tuple) else inputs.grad

    def _get_parameters(self, module):
        return list(module.parameters()), [each.grad for each in module.parameters()]

    def _zero_grad_parameters(self, module):
        module.zero_grad(set_to_none=False)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.get_name())
def test_a_layer(case):
    case(Driver())
