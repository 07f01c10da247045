"""The oracle is the same work done alone after `torch.manual_seed`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as functional
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, random_split
from torch.utils.flop_counter import FlopCounterMode
from transformers import GPT2Config, GPT2LMHeadModel, set_seed

import ftsafe
from ftsafe.stress.trial import identical
from support import CHECKOUT, LIMIT, elsewhere, run_python, spawn

pytestmark = pytest.mark.every_stack
HALVES = torch.full((40,), 0.5)


def generate():
    config = GPT2Config(
        vocab_size=64, n_positions=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None
    )
    return GPT2LMHeadModel(config).generate(torch.ones(1, 2, dtype=torch.long), do_sample=True, max_new_tokens=8)


def checkpointed(is_reentrant):
    x = HALVES.clone().requires_grad_()
    checkpoint(functional.dropout, x, use_reentrant=is_reentrant).sum().backward()
    return x.grad


def forked():
    with torch.random.fork_rng(devices=[]):
        inside = torch.rand(2)
    return inside, torch.rand(2)


def saved_and_restored():
    state = torch.get_rng_state()
    first = torch.rand(2)
    torch.set_rng_state(state)
    return first, torch.initial_seed(), state


def draw_in_a_worker(batch):
    return torch.rand(1)


def under_dispatch_modes():
    with FlopCounterMode(display=False), FlopCounterMode(display=False):
        return torch.rand(3), torch.native_dropout(HALVES, 0.5, True), torch.randperm(5), HALVES.bernoulli()


def compiled():
    torch.compiler.reset()
    function = torch.compile(lambda x: functional.dropout(x).bernoulli(), backend="aot_eager", fullgraph=True)
    return function(HALVES), function(HALVES)


class Noise(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x + torch.rand(())

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand(())


def higher_order_operators():
    mapped = torch.vmap(Noise.apply, randomness="same")(HALVES)
    chosen = torch.ops.higher_order.cond(HALVES.sum() > 0, torch.rand_like, torch.zeros_like, (HALVES,))
    return mapped, torch.func.grad(Noise.apply)(HALVES[0]), chosen


DRAWS = {
    "factories": lambda: (torch.rand(3), torch.randn(40), torch.randint(9, (3,)), torch.randperm(9)),
    "like": lambda: (torch.rand_like(HALVES), torch.randn_like(HALVES), torch.randint_like(HALVES, 9)),
    "out": lambda: (torch.rand(3, out=torch.empty(3)), torch.bernoulli(HALVES, out=torch.empty(40))),
    "in place": lambda: [
        getattr(torch.empty(9), name)() for name in ("cauchy_", "exponential_", "log_normal_", "random_")
    ],
    "of tensors": lambda: (torch.normal(HALVES, 1), torch.multinomial(HALVES, 3), torch.poisson(HALVES * 9)),
    "distributions": lambda: [
        kind(HALVES, HALVES).sample() for kind in (torch.distributions.Gamma, torch.distributions.Beta)
    ],
    "binomial": lambda: torch.binomial(HALVES * 20, HALVES),
    "dropout": lambda: (functional.dropout(HALVES), functional.alpha_dropout(HALVES, training=True)),
    "rrelu": lambda: functional.rrelu(-HALVES, training=True),
    "attention": lambda: functional.scaled_dot_product_attention(*[HALVES.view(1, 1, 5, 8)] * 3, dropout_p=0.5),
    "init": lambda: (nn.TransformerEncoderLayer(8, 2, 8)(torch.rand(2, 8)), nn.init.orthogonal_(torch.empty(3, 3))),
    "lstm": lambda: nn.LSTM(4, 4, 2, dropout=0.5)(torch.ones(3, 4))[0],
    "vmap": lambda: torch.vmap(torch.rand_like, randomness="different")(HALVES),
    "generate": generate,
    "shuffle": lambda: list(DataLoader(range(9), shuffle=True)),
    "workers": lambda: list(
        DataLoader(range(2), num_workers=1, collate_fn=draw_in_a_worker, multiprocessing_context="fork")
    ),
    "split": lambda: [list(part) for part in random_split(range(9), [4, 5])],
    "checkpoint": lambda: (checkpointed(True), checkpointed(False)),
    "fork_rng": forked,
    "state": saved_and_restored,
    "manual_seed": lambda: (torch.manual_seed(5).initial_seed(), torch.rand(2), set_seed(6), torch.rand(2)),
    "default_generator": lambda: torch.default_generator.manual_seed(5).initial_seed(),
    "own generator": lambda: torch.rand(2, generator=torch.Generator().manual_seed(9)),
    "compiled": compiled,
    "higher-order operators": higher_order_operators,
    "dispatch modes": under_dispatch_modes,
}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", DRAWS)
def test_the_stream_is_manual_seeds_and_the_process_stream_is_untouched(name):
    torch.manual_seed(1)
    alone = DRAWS[name](), torch.rand(1)
    torch.manual_seed(2)
    state = torch.get_rng_state()
    with ftsafe.rng(1):
        assert identical((DRAWS[name](), torch.rand(1)), alone)
    assert torch.equal(torch.get_rng_state(), state)


@given(st.lists(st.integers(-(2**63), 2**64 - 1), min_size=1, max_size=4))
def test_threads_with_any_seeds_each_get_their_own_stream(seeds):
    def draw(seed):
        with ftsafe.rng(seed):
            return torch.cat([torch.rand(1) for _ in range(20)])

    for seed, future in [(seed, spawn(draw, seed)) for seed in seeds]:
        generator = torch.Generator().manual_seed(seed)
        assert torch.equal(future.result(LIMIT), torch.cat([torch.rand(1, generator=generator) for _ in range(20)]))


def test_blocks_nest_and_hand_their_stream_off():
    torch.manual_seed(1)
    alone = [torch.rand(1) for _ in range(3)]
    with ThreadPoolExecutor(1) as pool:
        with ftsafe.rng(" 1 ") as generator:
            first = torch.rand(1)
            with ftsafe.rng(2):
                torch.rand(1)
            assert identical([first, pool.submit(torch.rand, 1).result(), torch.rand(1)], alone)
            assert torch.default_generator is generator is not elsewhere(lambda: torch.default_generator)
        assert (
            pool.submit(torch._C._dispatch_tls_local_include_set).result() == torch._C._dispatch_tls_local_include_set()
        )


def test_an_export_made_inside_a_block_does_not_keep_its_generator():
    class Noisy(nn.Module):
        def forward(self, x):
            return x.clone().normal_()

    stock = torch.export.export(Noisy(), (HALVES,)).graph_module.code
    with ftsafe.rng(1):
        assert torch.export.export(Noisy(), (HALVES,)).graph_module.code == stock


@pytest.mark.parametrize(
    ("seed", "error"), [(None, TypeError), (1.5, TypeError), ("one", TypeError), (2**64, ValueError)]
)
def test_a_bad_seed_is_named(seed, error):
    with pytest.raises(error, match=str(seed)), ftsafe.rng(seed):
        pass


@pytest.mark.slow
def test_the_sweep_example_equals_its_runs_made_alone():
    done = run_python(CHECKOUT / "examples" / "sweep.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("same as alone") == 4
