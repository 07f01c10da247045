import dis
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import TrainingArguments

import ftsafe
from ftsafe._sync import object_locks
from support import LIMIT, elsewhere, run_program, run_python, spawn

pytestmark = pytest.mark.every_stack


def test_a_plain_module_call_runs_stocks_instructions_once_its_cover_is_skipped():
    def executed():
        steps, module = [], nn.Identity()

        def trace(frame, event, _):
            if event == "line":
                steps.append((frame.f_code.co_filename, frame.f_lineno))
            return trace

        sys.settrace(trace)
        module(1)
        sys.settrace(None)
        return steps, [step.opname for step in dis.get_instructions(nn.Module._call_impl)][:60]

    stock = executed()
    with ftsafe.patched(skip="torch.every_module"):
        assert executed() == stock


@pytest.mark.filterwarnings("ignore::ftsafe.FtsafeWarning")
@given(st.lists(st.sampled_from([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]), min_size=1, max_size=4), st.data())
def test_backend_flags_come_back_after_any_exit_order(backends, data):
    def flags():
        return torch.backends.cuda.math_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()

    with ftsafe.patched(only="torch.backend_flags"):
        blocks = {number: sdpa_kernel(backend) for number, backend in enumerate(backends)}
        for block in blocks.values():
            block.__enter__()  # one request's, so that blocks which disagree overlap too
        for number in data.draw(st.permutations(list(blocks))):
            newest = backends[max(blocks)]
            assert flags() == (newest == SDPBackend.MATH, newest != SDPBackend.MATH)
            blocks.pop(number).__exit__(None, None, None)
    assert flags() == (True, True)


def test_blocks_that_agree_on_a_flag_run_in_parallel(shims):
    meeting = threading.Barrier(2)

    def meet(backend):
        has_priority = getattr(torch.nn.attention, "_is_sdp_priority_order_active", None)  # a context variable
        with sdpa_kernel(backend, set_priority=True):
            place = meeting.wait(LIMIT)
            assert has_priority is None or has_priority()
        assert has_priority is None or not has_priority()
        return place

    assert {future.result(LIMIT) for future in [spawn(meet, SDPBackend.MATH), spawn(meet, [SDPBackend.MATH])]} == {0, 1}


def test_the_autocast_cache_passes_to_the_next_thread(shims):
    def has_cache():
        with torch.autocast("cpu"), torch.autocast("cpu"):
            return torch.is_autocast_cache_enabled()

    with torch.autocast("cpu"):
        assert (has_cache(), elsewhere(has_cache)) == (True, False)
    assert elsewhere(has_cache)


def test_a_compile_waits_for_another_threads_trace_instead_of_reverting_its_patches(shims):
    tracing, compiled = threading.Event(), threading.Event()

    class Slow(nn.Sequential):
        def forward(self, x):
            tracing.set()
            assert not compiled.wait(0.5)
            return super().forward(x)

    trace = spawn(torch.fx.symbolic_trace, Slow(nn.Linear(1, 1)))
    tracing.wait(LIMIT)
    torch.compile(lambda x: x + 1, backend=lambda graph, _: compiled.set() or graph)(torch.ones(1))
    assert [node.op for node in trace.result(LIMIT).graph.nodes] == ["placeholder", "call_module", "output"]


def test_module_locks_leave_no_entry_behind(shims):
    nn.Sequential(nn.LazyLinear(1), nn.ReLU()).double()(torch.ones(1).double())
    assert not object_locks.objects.holders


def test_accelerator_scopes_are_private_and_quiet(shims, tmp_path):
    both_made = threading.Barrier(2)

    def train(precision):
        with ftsafe.accelerator_scope():
            TrainingArguments(tmp_path, use_cpu=True, bf16=precision == "bf16", report_to=[])
            accelerator = Accelerator(cpu=True, mixed_precision=precision)
            for _ in range(2):
                both_made.wait(LIMIT)
                with accelerator.accumulate():
                    pass
            return AcceleratorState().mixed_precision

    before = dict(AcceleratorState._shared_state), dict(GradientState._shared_state)
    with warnings.catch_warnings(action="error", category=ftsafe.FtsafeWarning):
        assert [future.result(LIMIT) for future in [spawn(train, "no"), spawn(train, "bf16")]] == ["no", "bf16"]
    assert (AcceleratorState._shared_state, GradientState._shared_state) == before


def test_threads_may_be_the_first_to_import_torch_and_its_cyclic_parts():
    run_program("""
        import ftsafe.auto
        from concurrent.futures import ThreadPoolExecutor
        from importlib import import_module

        names = ["torch._dynamo", "torch._inductor.compile_fx", "torch.export._trace", "transformers.modeling_utils"]
        with ThreadPoolExecutor(4) as pool:
            assert [module.__name__ for module in pool.map(import_module, names)] == names
    """)


def test_a_worker_that_compiles_nothing_is_not_warned(shims):
    with warnings.catch_warnings(action="error"):
        assert elsewhere(torch.optim.SGD, nn.Linear(1, 1).parameters()).param_groups


def test_backend_flags_reach_only_their_request():
    done = run_python("-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("backend_flags_program.py"))
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_profile_whose_thread_has_ended_does_not_hold_up_the_next():
    run_program("""
        import ftsafe.auto, threading, torch
        from torch.profiler import profile

        (thread := threading.Thread(target=(abandoned := profile()).start)).start()
        thread.join()
        try:
            with profile() as session:
                torch.ones(1).sin()
        except RuntimeError as error:  # an older torch refuses it, on stock too
            assert torch.__version__ < "2.16" and "Kineto" in str(error)
        else:
            assert "aten::sin" in [event.name for event in session.events()]
    """)


def test_another_thread_may_step_a_profile_within_a_phase_and_stop_one_of_all_threads():
    run_program("""
        import ftsafe.auto, pytest, torch
        from concurrent.futures import ThreadPoolExecutor
        from torch.profiler import _ExperimentalConfig, profile, schedule

        other = ThreadPoolExecutor(1)
        with profile(schedule=schedule(wait=0, warmup=0, active=2)) as session:
            torch.ones(1).sin()
            other.submit(session.step).result()
            with pytest.raises(RuntimeError, match="only by the thread that started it"):
                other.submit(session.step).result()
            assert session.step_num == 1
        assert "aten::sin" in [event.name for event in session.events()]

        (session := profile(experimental_config=_ExperimentalConfig(profile_all_threads=True))).start()
        other.submit(session.stop).result()
    """)
