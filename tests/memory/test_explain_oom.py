import threading

import pytest
import torch

import ftsafe
from support import LIMIT, run_program, wait_until

MIB, GIB = 1 << 20, 1 << 30


def message(requested, free, allocated, cached, extra=""):
    return (
        f"CUDA out of memory. Tried to allocate {requested}. GPU 1 has a total capacity of 79.15 GiB of which {free} is"
        f" free. {extra}Of the allocated memory {allocated} is allocated by PyTorch, and {cached} is reserved by"
        " PyTorch but unallocated. If reserved but unallocated memory is large try setting"
        " PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
    )


def own(size):
    return f"Including non-PyTorch memory, this process has {size} memory in use. "


def with_verdict(report, verdict):
    return {cause for cause, finding in report.causes.items() if finding.verdict == verdict}


def test_a_refusal_with_room_to_spare_blames_nothing():
    report = ftsafe.explain_oom(message("50.00 MiB", "70.68 GiB", "7.71 GiB", "144.00 MiB", own("8.46 GiB")))
    assert (report.device, report.requested, report.cached) == ("cuda:1", 50 * MIB, 144 * MIB)
    assert report.reserved == int(7.71 * GIB) + 144 * MIB
    assert with_verdict(report, "ruled out") == {"model size", "fragmentation", "memory limit"}
    assert with_verdict(report, "consistent") == set()
    assert "70.68 GiB" in str(report) and report.settings is None  # torch's advice is not a setting


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (message("2.00 GiB", "19.00 MiB", "78.50 GiB", "41.95 MiB", own("79.13 GiB")), "model size"),
        (message("4.00 GiB", "1.00 GiB", "50.00 GiB", "27.50 GiB", own("78.14 GiB")), "fragmentation"),
        (
            message(
                "1.00 GiB",
                "0 bytes",
                "8.00 GiB",
                "2.00 MiB",
                "Process 7 has 70.50 GiB memory in use. " + own("8.60 GiB"),
            ),
            "other processes",
        ),
    ],
)
def test_a_clear_case_leaves_one_cause(text, cause):
    assert with_verdict(ftsafe.explain_oom(text), "consistent") == {cause}


def test_a_memory_fraction_is_seen():
    report = ftsafe.explain_oom(message("2.00 GiB", "70.00 GiB", "7.00 GiB", "2.00 MiB", "7.92 GiB allowed; "))
    assert with_verdict(report, "consistent") == {"memory limit", "model size"}


def test_a_lone_listed_process_may_be_this_one_in_a_container():
    report = ftsafe.explain_oom(
        message("20.00 MiB", "3.00 MiB", "78.00 GiB", "0 bytes", "Process 9 has 79.14 GiB memory in use. ")
    )
    assert report.other_processes == {9: int(79.14 * GIB)}
    assert report.causes["other processes"].verdict == "unknown"


@pytest.mark.parametrize(
    ("text", "figures"),
    [
        (
            "CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 8.00 GiB total capacity; 5.00 GiB already\n"
            "   allocated; 3.00 MiB free; 7.00 GiB reserved in total by PyTorch)",
            {"requested": GIB, "capacity": 8 * GIB, "free": 3 * MIB, "cached": 2 * GIB},
        ),
        (
            "MPS backend out of memory (MPS allocated: 8.00 GB, other allocations: 1.00 GB, max allowed: 9.00 GB)."
            " Tried to allocate 256 bytes on private pool.",
            {"device": "mps:0", "requested": 256, "allowed": 9 * GIB, "free": None},
        ),
        (
            "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 7.00 GiB\n"
            "Requested               : 2.00 GiB\nDevice limit            : 8.00 GiB\nFree (according to CUDA): 0 bytes",
            {"device": "cuda:0", "requested": 2 * GIB, "free": 0, "allocated": 7 * GIB},
        ),
    ],
)
def test_other_allocators_wordings(text, figures):
    report = ftsafe.explain_oom(text)
    assert {name: getattr(report, name) for name in figures} == figures


def test_without_figures_every_cause_is_unknown(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    wrapped = ValueError("loading failed")
    wrapped.__cause__ = RuntimeError("CUDA error: out of memory")
    report = ftsafe.explain_oom(wrapped)
    assert with_verdict(report, "unknown") == report.causes.keys()
    assert "max_split_size_mb:64" in str(report)


def test_other_errors_are_refused():
    with pytest.raises(ValueError, match="not an out-of-memory error"):
        ftsafe.explain_oom(KeyError("x"))
    with pytest.raises(TypeError, match="exception or its message"):
        ftsafe.explain_oom(None)


def test_explaining_a_message_imports_no_torch():
    assert (
        run_program("import ftsafe, sys; ftsafe.explain_oom('out of memory'); print('torch' in sys.modules)") == "False"
    )


@pytest.mark.every_stack
def test_a_pool_tasks_error_gets_a_note_with_each_threads_bytes():
    go = threading.Event()
    with ftsafe.DevicePool({"cpu": 2}) as pool:
        wait_until(pool.on(nbytes="3 MiB", after=go).submit(int).running)
        error = pool.on(nbytes="5 MiB").submit(torch.empty, 1 << 60, dtype=torch.uint8).exception(LIMIT)
        go.set()
        assert not hasattr(pool.submit(lambda: torch.ones(2).view(3)).exception(), "__notes__")
    (note,) = error.__notes__
    assert all(part in note for part in ("on cpu", "1.00 EiB", "ftsafe-cpu-0", "ftsafe-cpu-1", "3.00 MiB", "5.00 MiB"))
    assert with_verdict(ftsafe.explain_oom(error), "consistent") == {"model size"}
