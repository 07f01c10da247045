"""Backend flags from many requests. The guards outlive a test, so `test_threads` runs this in a process of its own."""

import asyncio
import threading
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ftsafe
from ftsafe._torch.backend_flags import attention_flags, library_flags
from support import LIMIT, elsewhere, spawn

torch.manual_seed(0)
QUERY, IMAGES, STEPS = torch.randn(2, 2, 40, 32), torch.randn(20, 8, 12, 12), torch.randn(9, 2, 16)
CONVOLUTION, LSTM = nn.Conv2d(8, 8, 3), nn.LSTM(16, 16)
mkldnn, cudnn = torch.backends.mkldnn, torch.backends.cudnn


def attend():
    return nn.functional.scaled_dot_product_attention(QUERY, QUERY, QUERY)


def gradient():
    return torch.autograd.grad(CONVOLUTION(IMAGES).square().sum(), CONVOLUTION.weight)[0]


def math():
    return sdpa_kernel(SDPBackend.MATH)


def without_onednn():
    return mkldnn.flags(enabled=False, allow_tf32=None)


CASES = {
    "attention": (math, attend),
    "attention in inference mode": (math, torch.inference_mode()(attend)),
    "convolution": (without_onednn, lambda: CONVOLUTION(IMAGES)),
    "backward": (without_onednn, gradient),
    "lstm": (without_onednn, lambda: LSTM(STEPS)[0]),
    "gelu": (without_onednn, lambda: nn.functional.gelu(IMAGES)),
}


def inside(block, call):
    with block():
        return call()


STOCK = {name: (call(), inside(block, call)) for name, (block, call) in CASES.items()}


def traces():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.lstm, self.norm = CONVOLUTION, LSTM, nn.BatchNorm2d(8).eval()

        def forward(self, query, images, steps):
            with sdpa_kernel(SDPBackend.MATH):
                inner = nn.functional.scaled_dot_product_attention(query, query, query)
            outer = nn.functional.scaled_dot_product_attention(inner, query, query)
            return outer, nn.functional.gelu(self.norm(self.convolution(images))), self.lstm(steps)[0]

    def asks(x):
        return x + torch.backends.cuda.flash_sdp_enabled() + cudnn.enabled

    torch.compiler.reset()
    program = torch.export.export(Model(), (QUERY, IMAGES, STEPS))
    graphs = [
        each.graph_module.code for each in (program, program.run_decompositions({}), program.run_decompositions())
    ]
    results = [torch.compile(Model(), backend=name)(QUERY, IMAGES, STEPS) for name in ("eager", "aot_eager")]
    answer = torch.compile(asks, backend="eager")(torch.ones(()))
    return graphs, [tensor.tolist() for result in results for tensor in result], answer


STOCK_TRACES = traces()
ftsafe.install(only="torch.backend_flags")


def test_one_thread_has_no_guards():
    assert all(inside(block, call).equal(STOCK[name][1]) for name, (block, call) in CASES.items())
    assert not attention_flags._guarded and not library_flags._guarded


@pytest.mark.parametrize("name", CASES)
def test_the_owner_and_a_bystander_each_get_the_bits_that_they_get_alone(name):
    (block, call), (plain, changed) = CASES[name], STOCK[name]
    with block():
        assert elsewhere(call).equal(plain) and call().equal(changed)

    def repeat(block, wanted):
        return all(inside(block, call).equal(wanted) for _ in range(40))

    jobs = [spawn(repeat, *each) for each in [(block, changed), (nullcontext, plain)] * 2]
    assert all(job.result(LIMIT) for job in jobs)


def test_the_flags_matter_here():
    assert not any(STOCK[name][0].equal(STOCK[name][1]) for name in ("attention", "convolution"))


def test_blocks_that_disagree_are_open_together():
    meeting = threading.Barrier(2)

    def meet(backend):
        with sdpa_kernel(backend):
            meeting.wait(LIMIT)
            seen = torch.backends.cuda.flash_sdp_enabled()
            meeting.wait(LIMIT)
        return seen

    jobs = [spawn(meet, backend) for backend in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION)]
    assert [job.result(LIMIT) for job in jobs] == [False, True]


def test_tasks_of_one_loop_are_kept_apart():
    async def run(block):
        with block():
            await asyncio.sleep(0)
            return attend()

    async def both():
        return await asyncio.gather(run(nullcontext), run(math))

    assert all(map(torch.equal, asyncio.run(both()), STOCK["attention"]))


def test_what_a_bystander_sets_outlasts_a_block_and_what_the_block_does_not_undo_stays():
    with cudnn.flags(enabled=False):
        elsewhere(setattr, cudnn, "benchmark", True)
        cudnn.deterministic, mkldnn.deterministic = True, True
        assert (cudnn.enabled, cudnn.benchmark, cudnn.deterministic) == (False, False, True)
        assert elsewhere(lambda: (cudnn.enabled, cudnn.benchmark, cudnn.deterministic)) == (True, True, False)
    assert (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, mkldnn.deterministic) == (True, True, False, True)
    cudnn.benchmark = mkldnn.deterministic = False


def test_the_flags_of_einsum_are_checked_and_reach_only_their_request(monkeypatch):
    einsum = torch.backends.opt_einsum
    monkeypatch.setattr(einsum.m, "is_available", lambda: True)
    monkeypatch.setattr(einsum.m, "enabled", False)
    with einsum.flags(enabled=True, strategy="greedy"):
        assert (einsum.enabled, einsum.strategy, elsewhere(lambda: einsum.enabled)) == (True, "greedy", False)
        with pytest.raises(ValueError, match="strategy"), einsum.flags(strategy="fastest"):
            pass
    assert not einsum.enabled


def test_a_compile_or_a_graph_with_a_block_does_not_reach_a_bystander():
    seen = []

    def function(x):
        with sdpa_kernel(SDPBackend.MATH):
            return look(x)

    @torch.compiler.allow_in_graph
    def look(x):
        seen.append((torch.backends.cuda.flash_sdp_enabled(), elsewhere(torch.backends.cuda.flash_sdp_enabled)))
        return x + 1

    torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1))
    assert set(seen) == {(False, True)} and not attention_flags.views


def test_guarded_ops_export_and_compile_as_on_stock():
    assert attention_flags._guarded and library_flags._guarded
    assert traces() == STOCK_TRACES
