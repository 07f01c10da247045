"""The order of work on streams, judged by torch's stream sanitizer. Each check is also run with its fix taken out."""

import asyncio
import threading
from contextlib import contextmanager
from functools import partial

import accelerate
import pytest
import torch
from torch import nn
from torch.cuda import _sanitizer

import ftsafe
from ftsafe._models import stream_order
from ftsafe._sync.request import Scope
from ftsafe.checkpoint import shards
from ftsafe.pool import worker_stream
from support import LIMIT, elsewhere, run_program

pytestmark = pytest.mark.usefixtures("shims")


class Judge:
    """The sanitizer knows only the tensors, streams and events that it has seen being made, so there is one."""

    def __init__(self):
        self.mode, self.errors, self.lock = _sanitizer.CUDASanitizerDispatchMode(), [], threading.RLock()
        handle = self.mode.event_handler._handle_kernel_launch

        def launch(*args):
            with self.lock:
                self.errors += handle(*args)
            return []

        self.mode.event_handler._handle_kernel_launch = launch

    @contextmanager
    def watching(self):
        torch._C._push_on_torch_dispatch_stack(self.mode)
        try:
            with torch.no_grad():
                yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def on(self, stream, function, *args):
        """Run `function` on a stream of another thread, to its end on the host."""

        def run():
            with self.watching(), torch.cuda.stream(stream):
                return function(*args)

        return elsewhere(run)


_judge = Judge()


@pytest.fixture
def judge():
    torch.cuda.synchronize()
    _judge.errors.clear()
    return _judge


@pytest.fixture(params=["mended", "without the fix"])
def is_mended(request, monkeypatch):
    if request.param != "mended":
        monkeypatch.setattr(stream_order, "_wait", lambda *_: None)
    return request.param == "mended"


def ready(judge, device, make):
    with judge.watching():
        made = make().to(device), torch.ones(4, 4, device=device)
    torch.cuda.synchronize(device)
    return made


def linear():
    return nn.Linear(4, 4)


def in_a_block(model, new):
    with ftsafe.exclusive(model):
        model.weight.copy_(new["weight"])


def in_an_async_block(model, new):
    async def swap():
        async with ftsafe.exclusive(model):
            model.weight.copy_(new["weight"])

    asyncio.run(swap())


@pytest.mark.parametrize(
    "swap", [nn.Linear.load_state_dict, in_a_block, in_an_async_block], ids=["bare", "with", "async"]
)
@pytest.mark.parametrize("caller_and_admin", ["side default", "default side", "side side"])
def test_a_hot_swap_comes_between_two_calls(judge, is_mended, stub, device, swap, caller_and_admin):
    model, x = ready(judge, device, linear)
    new = ready(judge, device, linear)[0].state_dict()
    caller, admin = (torch.cuda.Stream(device) if each == "side" else None for each in caller_and_admin.split())
    swap, waits = getattr(type(model), swap.__name__, swap), stub.count("host_waits")
    judge.on(caller, model, x), judge.on(admin, swap, model, new), judge.on(caller, model, x)
    assert bool(judge.errors) != is_mended and stub.count("host_waits") == waits


class Scratch(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scratch", torch.ones(4, 4))

    def forward(self, x, writes=True):
        return (self.scratch.copy_(x) if writes else self.scratch) + 1


def test_calls_that_take_turns_are_in_order_with_each_other_and_with_readers(judge, is_mended, device):
    model, x = ready(judge, device, Scratch)
    streams = [torch.cuda.Stream(device), torch.cuda.Stream(device), None]
    for writes in (True, True, False, True, False, False, True):
        judge.on(streams[0], model, x, writes)
        streams.append(streams.pop(0))
    assert bool(judge.errors) != is_mended


def test_the_calls_of_an_offloaded_model_are_in_order(judge, is_mended, device):
    with judge.watching():
        model = accelerate.cpu_offload(nn.Sequential(linear(), Scratch()), device)
        model[1].scratch, x = torch.ones(4, 4, device=device), torch.ones(4, 4, device=device)
    torch.cuda.synchronize(device)
    for _ in range(2):
        judge.on(torch.cuda.Stream(device), model, x)
    assert bool(judge.errors) != is_mended


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_pools_task_is_after_its_submitter_and_before_its_reader(judge, device, is_mended, monkeypatch):
    if not is_mended:
        monkeypatch.setattr("ftsafe.pool.executor.origins_of", lambda *_: [])
        monkeypatch.setattr(worker_stream._StreamsUsed, "leaving", lambda self: None)

    def task(x):
        with judge.watching():
            return x + 1

    with ftsafe.DevicePool({device: 2}) as pool, judge.watching(), torch.cuda.stream(torch.cuda.Stream(device)):
        for _ in range(3):
            pool.submit(task, torch.ones(4, device=device).mul_(2)).result(LIMIT).add_(1)
    assert bool(judge.errors) != is_mended


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_save_reads_weights_after_the_callers_stream_has_written_them(
    judge, device, is_mended, tmp_path, monkeypatch
):
    def on_the_default_stream(writer, name, tensor, alias_of, add=shards.ShardWriter.add):
        with judge.watching():
            tensor.data.mul_(1)  # the last of the caller's work, which is still queued
            with torch.cuda.stream(torch.cuda.default_stream(device)):
                add(writer, name, tensor.clone(), alias_of)

    if not is_mended:  # as if a thread of the save's own read them
        monkeypatch.setattr(shards.ShardWriter, "add", on_the_default_stream)
    model, _ = ready(judge, device, linear)
    with judge.watching(), torch.cuda.stream(torch.cuda.Stream(device)), Watched(judge):
        model.weight.mul_(2)
        ftsafe.save_sharded(model.state_dict(), tmp_path)
        model.weight.mul_(2)
    assert bool(judge.errors) != is_mended


class Watched(Scope):
    """The threads that the block hands work to are judged too."""

    def __init__(self, judge):
        super().__init__(in_other_threads=judge.watching)

    def __enter__(self):
        self.open()

    def __exit__(self, *_):
        self.close()


def test_copies_through_the_gate_keep_their_order(judge, two_devices):
    with judge.watching(), ftsafe.device_lock("cuda:0"), torch.cuda.stream(torch.cuda.Stream(0)):
        there = torch.ones(4, device="cuda:0").mul_(2).to("cuda:1")
        torch.cuda.empty_cache()
        with ftsafe.serial_copies():
            there.to("cuda:0").add_(1).cpu()
    assert not judge.errors


def test_readers_do_not_wait_for_each_other_nor_models_for_other_models(judge, stub, device):
    (model, x), (other, _) = ready(judge, device, linear), ready(judge, device, linear)
    streams = [torch.cuda.Stream(device), torch.cuda.Stream(device)]
    for stream in streams:
        judge.on(stream, model, x)
    before = stub.count("events_awaited")
    judge.on(None, other.double)
    for stream in streams:
        judge.on(stream, model, x)
    assert stub.count("events_awaited") == before and not judge.errors


@pytest.mark.parametrize("is_mended", [True, False])
@pytest.mark.parametrize("change", [lambda model: model.double(), lambda model: model.to("cpu")], ids=["double", "cpu"])
def test_memory_that_a_change_frees_is_not_handed_out_before_an_event(
    judge, stub, device, change, is_mended, monkeypatch
):
    if not is_mended:
        monkeypatch.setattr(stream_order, "keep_memory_of", lambda holders: None)
    model, x = ready(judge, device, partial(nn.Linear, 4, 4, bias=False))  # so that nothing is allocated afterwards
    address = model.weight.data_ptr()
    judge.on(torch.cuda.Stream(device), model, x)
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        elsewhere(lambda: (torch.cuda.set_stream(torch.cuda.Stream(device)), change(model)))
        trace = torch.cuda.memory._snapshot()["device_traces"][device.index]
    finally:
        torch.cuda.memory._record_memory_history(None)
    # A block that no other stream is known to use is free in the very step that asks for it.
    steps = [(each["action"], each.get("addr")) for each in trace]
    asked = steps.index(("free_requested", address))
    assert (steps[asked + 1 : asked + 2] != [("free_completed", address)]) == is_mended


def test_nothing_is_recorded_or_awaited_inside_a_capture(judge, stub, device):
    model, x = ready(judge, device, Scratch)
    judge.on(torch.cuda.Stream(device), model, x)
    with torch.cuda.device(device), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream(device)):
        before = stub.count("events_recorded"), stub.count("events_awaited")
        model(x)
        with ftsafe.exclusive(model):
            model(x)
        assert (stub.count("events_recorded"), stub.count("events_awaited")) == before


def test_a_program_on_the_default_stream_records_nothing():
    program = """
        import ctypes, ftsafe.auto, ftsafe, threading, torch
        from ftsafe._models import stream_order

        model, x = torch.nn.BatchNorm1d(4).cuda(), torch.ones(4, 4, device="cuda")
        for job in [lambda: model(x), lambda: model.load_state_dict(model.state_dict()), lambda: model(x)]:
            (thread := threading.Thread(target=job)).start(), thread.join()
        with ftsafe.exclusive(model):
            model.half()
        print(ctypes.c_long.in_dll(ctypes.CDLL(None), "stub_events_recorded").value, stream_order._marks)
    """
    assert run_program(program) == "0 {}"
