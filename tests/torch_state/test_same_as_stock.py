"""Single-threaded programs that use what the torch shims touch, eagerly and under each tracer."""

import copy
import io
import pickle
from argparse import Namespace
from fractions import Fraction

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import ftsafe
from ftsafe.stress.trial import identical

pytestmark = [pytest.mark.every_stack, pytest.mark.filterwarnings("ignore")]
X = torch.linspace(-1, 1, 8).view(2, 4)


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.linear.register_forward_pre_hook(lambda _, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
        self.linear.register_forward_hook(lambda _, args, output: output * 2)
        self.linear.register_forward_hook(lambda _, args, kwargs, output: output - 1, with_kwargs=True, prepend=True)

    def forward(self, x):
        return self.linear(x)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            y = self.linear(self.linear(x))[None]
            return nn.functional.scaled_dot_product_attention(y, y, y) + torch.compiler.is_compiling()


class Branching(Hooked):
    def forward(self, x):
        return torch.cond(x.sum() > -9, lambda value: self.linear(value), lambda value: value.cos(), (x,))


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = parametrize.register_parametrization(nn.Linear(4, 4), "weight", nn.Tanh())

    def forward(self, x):
        with parametrize.cached():
            return self.linear(self.linear(x))


class Transformed(Hooked):
    def forward(self, x):
        return torch.func.jvp(torch.sin, (x,), (x,))[1] + self.linear.to(torch.float32)(x)


class Checkpointed(Blocks):
    def forward(self, x):
        with set_checkpoint_early_stop(False):
            return checkpoint(self.linear, x, use_reentrant=False)


def trained(model):
    model(X).sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def compiled(model, *, fullgraph):
    torch.compiler.reset()
    graphs = []
    result = torch.compile(
        model, backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph, fullgraph=fullgraph
    )(X)
    return result, graphs


def exported(model):
    torch.export.save(torch.export.export(model, (X,)).run_decompositions(), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    return program.graph_module.code, program.module()(X)


ROUTES = {
    "eager": trained,
    "fullgraph": lambda model: compiled(model, fullgraph=True),
    "export": exported,
    "symbolic_trace": lambda model: torch.fx.symbolic_trace(model).code,
    "make_fx": lambda model: make_fx(model)(X).code,
}


def outcome(program):
    torch.manual_seed(0)
    try:
        return program()
    except Exception as error:  # some pairs are not supported on stock either
        return type(error).__name__


def assert_same_as_stock(program):
    stock = outcome(program)
    with ftsafe.patched():
        shimmed = outcome(program)
    assert identical(shimmed, stock), (shimmed, stock)
    return stock


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", [Hooked, Blocks, Branching, Cached, Transformed, Checkpointed, nn.LazyLinear])
def test_a_model_gives_stocks_result(kind, route):
    stock = assert_same_as_stock(lambda: ROUTES[route](kind(4) if kind is nn.LazyLinear else kind()))
    assert route != "eager" or isinstance(stock, list)


def test_blocks_that_span_a_graph_break_compile_the_same_graphs():
    def function(x):
        with torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
            y = x @ x.t()
            torch._dynamo.graph_break()
            return y @ y

    assert assert_same_as_stock(lambda: compiled(function, fullgraph=False))[0].dtype == torch.bfloat16


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_still_reads_upstreams_source():
    def program():
        class Scripted(nn.Linear):
            def forward(self, x):
                with torch.autocast("cpu", enabled=False):
                    return x * 2 if torch.compiler.is_compiling() else x + self.bias

        return torch.jit.script(Scripted(4, 4))(X), torch.jit.trace(Hooked(), X)(X)

    assert isinstance(assert_same_as_stock(program), tuple)


def test_hook_handles_survive_deepcopy_and_pickle():
    def program():
        model = nn.Identity()
        model.handle = model.register_forward_hook(double)
        twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        before = [twin(X) for twin in twins]
        for twin in twins:
            twin.handle.remove()
        return before, [twin(X) for twin in twins], model(X)

    assert isinstance(assert_same_as_stock(program), tuple)


def double(module, args, output):
    return 2 * output


def test_safe_globals_nest_beside_the_process_wide_list(shims):
    def allowed():
        return {Namespace, Fraction, range} & set(torch.serialization.get_safe_globals())

    with torch.serialization.safe_globals([Namespace]):
        with torch.serialization.safe_globals([Namespace, Fraction]):
            torch.serialization.add_safe_globals([range])
            assert allowed() == {Namespace, Fraction, range}
        assert allowed() == {Namespace, range}
    assert allowed() == {range}
    torch._weights_only_unpickler._remove_safe_globals([range])


@pytest.mark.parametrize(
    ("block", "read"),
    [
        (
            lambda: torch.serialization.safe_globals([Fraction]),
            lambda: Fraction in torch.serialization.get_safe_globals(),
        ),
        (torch.autograd.detect_anomaly, torch.is_anomaly_enabled),
        (lambda: torch.autocast("cpu"), lambda: torch.is_autocast_enabled("cpu")),
        (parametrize.cached, lambda: bool(parametrize._cache_enabled)),
        (lambda: sdpa_kernel(SDPBackend.MATH), lambda: not torch.backends.cuda.flash_sdp_enabled()),
    ],
)
@pytest.mark.parametrize("shims_come_first", [True, False])
def test_a_block_that_crosses_install_or_uninstall_ends_cleanly(block, read, shims_come_first):
    first, second = (ftsafe.patched(), block()) if shims_come_first else (block(), ftsafe.patched())
    first.__enter__()
    second.__enter__()
    assert read()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert not read()
