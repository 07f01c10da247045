"""Correct programs around the compiler's switches, the profiler and the hub's client, with and without the shims."""

import gc
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from contextvars import Context

import huggingface_hub
import pytest
import torch
from torch._dynamo import config, eval_frame
from torch.compiler import set_stance
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils import _python_dispatch as dispatch
from torch.utils.flop_counter import FlopCounterMode

import ftsafe
from ftsafe.shims.torch import profiler
from support import LIMIT, elsewhere

pytestmark = [pytest.mark.every_stack, pytest.mark.filterwarnings("error::ftsafe.FtsafeWarning")]
has_one_client = pytest.mark.skipif(not hasattr(huggingface_hub, "close_session"), reason="huggingface_hub 0.x")


@pytest.fixture(params=["stock", "ftsafe"])
def both(request):
    with ftsafe.patched() if request.param == "ftsafe" else nullcontext():
        yield


def skips_guards():
    return eval_frame._stance.skip_guard_eval_unsafe


def test_a_stance_that_is_set_by_a_plain_call_is_every_threads(both):
    for keep in (lambda made: None, [].append):
        keep(set_stance(skip_guard_eval_unsafe=True))
        try:
            assert skips_guards() and elsewhere(skips_guards)
            with set_stance("default"):
                assert not skips_guards()
            assert skips_guards()
        finally:
            set_stance("default")
    assert not skips_guards() and not elsewhere(skips_guards)


def test_stances_nest_decorate_and_follow_work_that_is_handed_off(both):
    compiled = torch.compile(lambda x: (torch.compiler.is_dynamo_compiling(), x + 1), backend="eager")
    eagerly = set_stance("force_eager")(lambda: compiled(torch.ones(1))[0])
    assert compiled(torch.ones(1))[0] and not eagerly() and compiled(torch.ones(1))[0]
    with ThreadPoolExecutor(1) as pool, set_stance(skip_guard_eval_unsafe=True):
        with ExitStack() as stack:
            stack.enter_context(set_stance("default"))
            assert not skips_guards()
        assert skips_guards() and pool.submit(skips_guards).result(LIMIT)
        set_stance("default")
        assert not skips_guards()
        set_stance(skip_guard_eval_unsafe=True)
    assert not skips_guards() and type(eval_frame._stance) is eval_frame.DynamoStance


def test_a_stance_cannot_be_set_in_a_compiled_function(both):
    def body(x):
        with set_stance("force_eager"):
            return x + 1

    with pytest.raises(Exception, match=r"set_stance|forbidden"):
        torch.compile(body, backend="eager")(torch.ones(1))
    assert eval_frame._stance.stance == "default"


def test_stances_that_are_made_first_and_entered_later_leave_nothing(shims):
    first, second = (make(skip_guard_eval_unsafe=True) for make in (set_stance, set_stance))
    with first, second:
        assert skips_guards() and not elsewhere(skips_guards)
    assert not skips_guards()


def test_a_bystander_never_sees_the_stance_of_a_with_statement(shims):
    seen = []

    class Watched(torch._dynamo.set_stance):
        def __enter__(self):
            seen.append(elsewhere(skips_guards))
            return super().__enter__()

    with Watched(skip_guard_eval_unsafe=True):
        seen.append(skips_guards())
    assert seen == [False, True]


def test_a_config_patch_restores_its_own_names_only(both):
    limit, integers = config.recompile_limit, config.specialize_int
    try:
        with config.patch(recompile_limit=1):
            config.recompile_limit, config.specialize_int = 2, not integers
            with config.patch("recompile_limit", 3):
                assert config.get_config_copy()["recompile_limit"] == 3
            assert config.recompile_limit == 2
        assert (config.recompile_limit, config.specialize_int) == (limit, not integers)
    finally:
        config.specialize_int = integers
    with pytest.raises(AttributeError, match="no_such_setting"), config.patch(no_such_setting=1):
        pass


def test_a_config_patch_decorates_a_test_class_and_steers_a_compile(both):
    @config.patch(recompile_limit=1)
    class Case(unittest.TestCase):
        def test(self):
            compiled = torch.compile(
                lambda x, n: (torch.compiler.is_dynamo_compiling(), x * n), backend="eager", dynamic=False
            )
            assert [compiled(torch.ones(1), n)[0] for n in (2, 3)] == [True, False]

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(unittest.TestResult())
    assert (result.testsRun, result.failures, result.errors) == (1, [], []) and config.recompile_limit > 1


def test_a_thread_that_has_its_callers_modes_is_in_a_mode(both):
    def as_autograd_does(mode):
        dispatch._push_mode(mode)
        try:
            return dispatch.is_in_torch_dispatch_mode()
        finally:
            dispatch._pop_mode()

    with FlopCounterMode(display=False):
        assert elsewhere(as_autograd_does, dispatch._get_current_dispatch_mode())
    assert not as_autograd_does(dispatch.TorchDispatchMode())


def test_a_mode_outlasts_the_shim():
    with ExitStack() as mode:
        with ftsafe.patched():
            mode.enter_context(FlopCounterMode(display=False))
        assert dispatch.is_in_torch_dispatch_mode()
    assert not dispatch.is_in_torch_dispatch_mode()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_scheduled_profile_frees_the_profiler_between_its_rounds(both):
    rounds = []
    steps = schedule(wait=1, warmup=1, active=1, repeat=2)
    with profile(activities=[ProfilerActivity.CPU], schedule=steps, on_trace_ready=rounds.append) as session:
        for _ in range(6):
            torch.ones(1).sin()
            session.step()
        assert not profiler._session.holders
    assert len(rounds) == 2
    Context().run(session.start)  # one request of a server starts it, and another stops it
    session.stop()
    assert not profiler._session.holders


@has_one_client
def test_a_client_that_only_the_caller_has_is_closed_at_once(both):
    client = huggingface_hub.get_session()
    huggingface_hub.close_session()
    assert client.is_closed and not huggingface_hub.get_session().is_closed


@has_one_client
def test_a_client_that_was_spared_is_closed_when_its_last_user_lets_go(shims, monkeypatch):
    closed = []
    monkeypatch.setattr(huggingface_hub.get_session()._transport, "close", lambda: closed.append(True))
    elsewhere(huggingface_hub.close_session)
    gc.collect()
    assert not closed
    huggingface_hub.get_session()
    gc.collect()
    assert closed


@torch.library.custom_op("ftsafe_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


@positives.register_fake
def _(x):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


@pytest.mark.parametrize("only", [[], ["torch.fake_context"]])
def test_a_fake_kernel_has_its_context(only):
    class Model(torch.nn.Module):
        def forward(self, x):
            return positives(x) * 2

    with ftsafe.patched(only=only):
        exported = torch.export.export(Model(), (torch.ones(3),))
        with pytest.raises(RuntimeError, match="data-dependent"):
            positives(torch.ones(3, device="meta"))
        assert torch.library.get_ctx() is None
    assert exported.module()(torch.tensor([1.0, -1, 2])).tolist() == [2, 4]
