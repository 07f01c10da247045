"""`ftsafe.rng` on a GPU. It needs no shims."""

import threading
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.utils import checkpoint

import ftsafe
from ftsafe._torch import rng_kernels, rng_shared
from simulated import DEVICE, ones, sim, wait_until_queued
from support import LIMIT, elsewhere, spawn

QUERY = torch.randn(1, 1, 8, 8).to(DEVICE)


def attend(dropout_p=0.5):
    return torch.ops.aten._scaled_dot_product_efficient_attention(QUERY, QUERY, QUERY, None, False, dropout_p)[0]


def reseeding():
    first, state = torch.rand(4, device=DEVICE), sim.get_rng_state()
    with torch.random.fork_rng([0], device_type="sim"):
        torch.manual_seed(5)
        second = torch.rand(4, device=DEVICE)
    third = torch.rand(4, device=DEVICE)
    sim.set_rng_state(state)
    fourth = torch.rand(4, device=DEVICE)
    sim.manual_seed(6)
    return torch.cat([first, second, third, fourth, torch.rand(4, device=DEVICE) + sim.initial_seed()])


def checkpointed(**options):
    leaf = QUERY.clone().requires_grad_()
    checkpoint.checkpoint(lambda x: functional.dropout(x).square(), leaf, **options).sum().backward()
    return leaf.grad


DRAWS = {
    "randn": lambda: torch.randn(8, device="sim"),
    "second device": lambda: torch.randn(8, device="sim:1"),
    "randint": lambda: torch.randint(99, (8,), device=DEVICE),
    "randperm": lambda: torch.randperm(20, device=DEVICE),
    "multinomial": lambda: torch.multinomial(ones(), 9, True),
    "normal of a host scalar": lambda: torch.normal(0.0, ones()),
    "by name": lambda: torch.rand(8, device=DEVICE, generator=sim.default_generators[0]),
    "init": lambda: torch.nn.Linear(4, 4, device=DEVICE).weight.detach(),
    "dropout": lambda: functional.dropout(QUERY),
    "dropout in place": lambda: functional.dropout(QUERY.clone(), inplace=True),
    "dropout mask": lambda: torch.native_dropout(QUERY, 0.3, None)[1],
    "attention": attend,
    "math attention": lambda: functional.scaled_dot_product_attention(QUERY, QUERY, QUERY, dropout_p=0.5),
    "reseeding": reseeding,
    "reentrant checkpoint": partial(checkpointed, use_reentrant=True),
    "checkpoint": partial(checkpointed, use_reentrant=False),
    "selective checkpoint": partial(
        checkpointed,
        use_reentrant=False,
        context_fn=partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]),
    ),
}


def states():
    return [torch.get_rng_state().tolist(), sim.get_rng_state(0).tolist(), sim.get_rng_state(1).tolist()]


@pytest.fixture(autouse=True)
def no_warnings():
    rng_kernels._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", ftsafe.FtsafeWarning)
        yield


def test_bystanders_keep_torchs_own_ops_until_attention_drops_something():
    with ftsafe.rng(0):
        functional.dropout(torch.rand(4, device=DEVICE))
        attend(0.0)
    assert not rng_shared.is_guarded()


@pytest.mark.parametrize("name", DRAWS)
def test_draws_equal_a_serial_run_and_leave_the_shared_generators_alone(name):
    torch.manual_seed(7)
    alone = [DRAWS[name]() for _ in range(2)]
    torch.manual_seed(8)
    before = states()
    with ftsafe.rng(7):
        private = [DRAWS[name]() for _ in range(2)]
        assert elsewhere(states) == before
    assert all(
        got.dtype == want.dtype and got.tolist() == want.tolist() for got, want in zip(private, alone, strict=True)
    )
    assert states() == before


def test_a_checkpoint_can_be_recomputed_after_the_block_has_ended():
    leaf = QUERY.clone().fill_(1).requires_grad_()
    with ftsafe.rng(1):
        output = checkpoint.checkpoint(functional.dropout, leaf, use_reentrant=False)
    output.sum().backward()
    assert leaf.grad.tolist() == output.tolist()


def test_a_generator_of_the_programs_own_is_respected_and_blocks_nest():
    expected = [
        torch.rand(4, device=DEVICE, generator=sim.Generator().manual_seed(seed)).tolist() for seed in (1, 2, 3)
    ]
    with ftsafe.rng(3):
        got = [torch.rand(4, device=DEVICE, generator=sim.Generator().manual_seed(1)).tolist()]
        with ftsafe.rng(2):
            got.append(torch.rand(4, device=DEVICE).tolist())
        got.append(torch.rand(4, device=DEVICE).tolist())
    assert got == expected


@pytest.mark.parametrize(
    "action", [DRAWS["randn"], DRAWS["dropout"], attend, sim.get_rng_state, lambda: sim.manual_seed(2) or attend()]
)
def test_a_bystander_waits_while_the_default_generator_is_lent(action, monkeypatch):
    torch.manual_seed(1)
    attention_alone = attend()
    torch.manual_seed(2)
    action_alone, owner, bystanders = action(), threading.get_ident(), []

    def meet():
        if threading.get_ident() == owner:
            bystanders.append(spawn(action))
            wait_until_queued(bystanders[0])

    torch.manual_seed(2)
    monkeypatch.setattr(sim, "during_draw", meet)
    with ftsafe.rng(1):
        assert attend().tolist() == attention_alone.tolist()
    assert bystanders[0].result(LIMIT).tolist() == action_alone.tolist()


def test_the_generator_is_given_back_when_attention_raises():
    before = states()
    with ftsafe.rng(1), pytest.raises(RuntimeError):
        torch.ops.aten._scaled_dot_product_efficient_attention(QUERY, ones(), ones(), None, False, 0.5)
    assert states() == before


def test_private_draws_go_on_beside_a_capture():
    def draws():
        with ftsafe.rng(1):
            return functional.dropout(attend() + torch.rand(8, device=DEVICE)).tolist()

    alone = draws()
    with ftsafe.patched(only="torch.graph_capture"), sim.graph(sim.CUDAGraph()):
        assert elsewhere(draws) == alone


def test_a_capture_inside_the_block_warns_once_and_works_as_outside():
    graph = sim.CUDAGraph()
    with pytest.warns(ftsafe.FtsafeWarning, match="CUDA graph") as caught, ftsafe.rng(1), sim.graph(graph):
        result = functional.dropout(torch.rand(8, device=DEVICE))
    torch.manual_seed(4)
    expected = functional.dropout(torch.rand(8, device=DEVICE))
    torch.manual_seed(4)
    graph.replay()
    assert result.tolist() == expected.tolist() and len(caught) == 1


def test_cudnn_rnn_dropout_warns():
    x = torch.ones(1, device="meta")

    def rnn(dropout):
        with pytest.raises((RuntimeError, IndexError, AssertionError, AttributeError)):  # there is no cuDNN to run it
            torch._cudnn_rnn(x, [], 0, None, x, None, 0, 1, 0, 2, False, dropout, True, False, [], None)

    with ftsafe.rng(1):
        rnn(0.0)
        with pytest.warns(ftsafe.FtsafeWarning, match="RNN dropout"):
            rnn(0.5)


def test_seeding_before_cuda_has_started_reaches_only_the_block():
    """torch's own start-up and seeding code, over generators of the simulated device."""
    shared = (sim.Generator().manual_seed(11),)
    cuda = mock.patch.multiple(
        torch.cuda,
        create=True,
        Generator=sim.Generator,
        is_current_stream_capturing=lambda: False,
        _initialized=False,
        _cudart=object(),
        _queued_calls=[call for call in torch.cuda._queued_calls if "ftsafe" in call[0].__module__],
        default_generators=(),
    )
    driver = mock.patch.object(torch._C, "_cuda_init", lambda: setattr(torch.cuda, "default_generators", shared))
    one_gpu = mock.patch.multiple(torch.cuda.random, device_count=lambda: 1, current_device=lambda: 0)
    with cuda, driver, one_gpu:
        torch.manual_seed(12)
        with ftsafe.rng(1):
            torch.manual_seed(2)
            assert not torch.cuda.is_initialized()
            assert torch.cuda.initial_seed() == 2
            torch.cuda.manual_seed(3)
            assert (torch.cuda.initial_seed(), elsewhere(torch.cuda.initial_seed)) == (3, 12)
        with ftsafe.rng(4):
            assert torch.cuda.initial_seed() == 4
        assert torch.cuda.initial_seed() == 12 and list(torch.cuda.default_generators) == list(shared)
