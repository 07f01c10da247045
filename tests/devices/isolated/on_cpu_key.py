"""With the gate on the CPU key every real workload goes through it, and must not notice."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import ftsafe
from ftsafe._devices.copy_gate import gate_copies
from ftsafe.stress.trial import identical
from support import LIMIT, spawn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x).to(torch.float64)
        y[0] = 1
        return y.t().contiguous()


X = torch.arange(8.0).view(2, 4)


def autograd():
    net = Net()
    (gradient,) = torch.autograd.grad(net(X).square().sum(), net.linear.weight, create_graph=True)
    gradient.sum().backward()
    return net.linear.weight.grad


def compiled(backend):
    torch.compiler.reset()
    return torch.compile(Net(), backend=backend, fullgraph=True)(X)


def across_a_graph_break():
    torch.compiler.reset()
    graphs = []

    def function(x):
        torch._dynamo.graph_break()
        return torch.compiler.disable(torch.Tensor.double, recursive=False)(x) + 1

    return torch.compile(function, backend=lambda graph, _: graphs.append(graph.code) or graph)(X), graphs


def calls_seen_by_modes():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    with Functions(), Operators():
        X.double().copy_(2)
    return seen


class Marked(torch.Tensor):
    pass


def subclass_under_a_default_dtype():
    with ftsafe.default_dtype("bfloat16"):
        made = Marked(X.double().numpy())
    return type(made), made.dtype, made.tolist()


WORKLOADS = {
    "autograd": autograd,
    "inductor": lambda: compiled("inductor"),
    "aot_eager": lambda: compiled("aot_eager"),
    "graph break": across_a_graph_break,
    "export": lambda: (lambda program: (program.graph_module.code, program.module()(X)))(
        torch.export.export(Net(), (X,))
    ),
    "fx": lambda: make_fx(Net())(X).code,
    "vmap": lambda: torch.vmap(torch.Tensor.double)(X),
    "function subclass": lambda: type(X.as_subclass(Marked).double()),
    "subclass constructors": lambda: [
        (type(made), made.tolist(), made._is_view(), made._version)
        for made in (
            Marked(X.double().numpy()),
            Marked([1, 2]),
            Marked(X),
            Marked(),
            Marked(2, 0),
            Marked(X.shape).zero_(),
        )
    ],
    "subclass constructor under a default dtype": subclass_under_a_default_dtype,
    "compiled constructor": lambda: torch.compile(lambda x: x + torch.Tensor([1.0]), backend="eager")(X),
    "compiled subclass": lambda: type(torch.compile(lambda x: Marked(x) + 1, backend="eager")(X)),
    "wrapper subclass": lambda: TwoTensor(X, -X).double().b,
    "lazy module": lambda: (torch.manual_seed(0), nn.LazyLinear(2).double()(X.double()))[1],
    "scalars": lambda: [torch.empty(2, dtype=torch.cdouble).copy_(value) for value in (True, 2**40 + 1, 0.1, 1j)],
    "conjugate views": lambda: torch.empty(2, 4, dtype=torch.cfloat).copy_((X * 1j).conj()),
    "modes": calls_seen_by_modes,
}


@pytest.fixture(scope="module")
def stock():
    results = {name: workload() for name, workload in WORKLOADS.items()}
    gate_copies("cpu")
    return results


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_result_is_stocks(stock, name):
    assert identical(WORKLOADS[name](), stock[name])


def test_the_workloads_do_pass_the_gate(stock):
    with ftsafe.device_lock("cpu"):
        waiting = spawn(autograd)
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
    assert identical(waiting.result(LIMIT), stock["autograd"])
