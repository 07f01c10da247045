"""Each shim and public function that touches CUDA, on torch's real allocator, generators, streams and graphs.

Kernels do nothing here, so a draw is known by how far it moves a generator.
"""

import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._inductor import compile_fx, cudagraph_trees
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import ftsafe
from ftsafe._devices import copy_gate
from ftsafe._torch import graph_trees
from support import LIMIT, elsewhere, run_program, spawn, wait_until

pytestmark = [pytest.mark.usefixtures("shims"), pytest.mark.filterwarnings("error::ftsafe.FtsafeWarning")]
TREES_ON_THREADS = torch.__version__ >= "2.13"


def position(device):
    torch.cuda.init()
    generator = torch.cuda.default_generators[device.index]
    return generator.initial_seed(), generator.get_offset()


def attend(x):
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return nn.functional.scaled_dot_product_attention(*[x.view(1, 1, 8, 8)] * 3, dropout_p=0.5)


DRAWS = [torch.rand_like, torch.randn_like, torch.bernoulli, nn.Dropout(0.5), attend, torch.Tensor.exponential_]


@pytest.mark.parametrize("draw", DRAWS, ids=lambda each: getattr(each, "__name__", "dropout"))
@pytest.mark.parametrize("block", [ftsafe.rng, ftsafe.isolated])
def test_a_private_stream_moves_as_the_serial_one_and_leaves_the_shared_one(device, draw, block):
    x = torch.ones(64, device=device)
    torch.manual_seed(3), draw(x)
    alone, shared = position(device), (torch.manual_seed(0), position(device))[1]
    with block(3):
        draw(x)
        assert position(device) == alone != (3, 0)
    assert position(device) == shared


def test_requests_that_seed_keep_their_own_generators(device):
    both = threading.Barrier(2, timeout=LIMIT)

    def request(seed, meet=int):
        (torch.manual_seed if seed == 1 else torch.cuda.manual_seed_all)(seed)
        meet()
        for _ in range(seed):
            torch.rand(4, device=device)
        meet()
        return position(device)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(request, [1, 2], [both.wait] * 2)) == [request(1), request(2)]


def test_a_checkpoint_beside_other_draws_recomputes_from_where_its_forward_began(device):
    began, x = [], torch.ones(64, device=device, requires_grad=True)

    def layer(x):
        began.append(torch.cuda.get_rng_state(device))
        return nn.functional.dropout(x, 0.5).sin()

    def train():
        y = checkpoint(layer, x, use_reentrant=False)
        after = elsewhere(lambda: (torch.rand(4, device=device), torch.cuda.get_rng_state(device))[1])
        y.sum().backward()
        return after

    assert torch.equal(elsewhere(train), torch.cuda.get_rng_state(device)) and torch.equal(*began)


def test_fork_rng_does_not_rewind_a_bystander(device):
    def draw():
        torch.rand(4, device=device)
        return torch.cuda.get_rng_state(device).tolist()

    def forked():
        with torch.random.fork_rng([device]):
            return elsewhere(draw)

    assert elsewhere(forked) != draw()


def test_a_block_of_attention_flags_chooses_the_kernel_for_its_request_only(device):
    query = torch.ones(1, 1, 8, 8, device=device)

    def choice():
        return SDPBackend(torch._fused_sdp_choice(query, query, query))

    usual = choice()
    with sdpa_kernel(SDPBackend.MATH):
        assert (elsewhere(choice), choice()) == (usual, SDPBackend.MATH) and usual is not SDPBackend.MATH


def test_a_backward_on_the_device_sees_its_callers_blocks(device):
    seen, x = [], torch.ones(4, device=device, requires_grad=True)
    x.register_hook(lambda _: seen.append(torch.get_default_dtype()))
    with ftsafe.default_dtype(torch.float64):
        x.sin().sum().backward()
    assert seen == [torch.float64]


def test_autocast_gives_each_thread_its_own_cast(device):
    layer, x = nn.Linear(8, 8).to(device), torch.ones(8, 8, device=device)
    with torch.autocast("cuda", torch.float16):
        layer(x)
        assert elsewhere(torch.autocast("cuda", torch.bfloat16)(layer), x).dtype is torch.bfloat16


def capturing(device, meanwhile):
    x, graph = torch.ones(4, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(priority=-2)):
        x.add_(1)
        result = meanwhile()
    graph.replay()
    return result


def test_other_threads_allocate_and_wait_beside_a_capture(device):
    def work():
        return torch.empty(1 << 24, device=device).numel(), torch.ones(1).to(device).cpu().item()

    assert capturing(device, lambda: elsewhere(work)) == (1 << 24, 1)


@pytest.mark.parametrize(
    "job", [torch.cuda.synchronize, lambda device: capturing(device, int)], ids=["wait", "capture"]
)
def test_what_would_spoil_a_capture_waits_for_it(device, job):
    from ftsafe._torch.captures import _device

    def start():
        future = spawn(job, device)
        wait_until(lambda: _device("cuda", device.index).lock.queue or future.done())
        assert not future.done()
        return future

    capturing(device, start).result(LIMIT)


def test_a_draw_beside_a_capture_does_not_raise(device):
    assert capturing(device, lambda: spawn(torch.rand, 4, device=device)).result(LIMIT).shape == (4,)


def test_captures_on_two_gpus_are_open_at_once(two_devices):
    both = threading.Barrier(2, timeout=LIMIT)
    kept = [torch.ones(4, device=index) for index in range(2)]
    futures = [spawn(capturing, tensor.device, both.wait) for tensor in kept]
    assert sorted(future.result(LIMIT) for future in futures) == [0, 1]


def test_empty_cache_waits_for_a_copy_between_gpus_and_then_frees(two_devices, stub):
    kept = [torch.ones(4, device=index) for index in range(2)]
    address = torch.empty(1 << 25, device=0).data_ptr()
    with ftsafe.device_lock(kept[1].device):
        emptying = spawn(torch.cuda.empty_cache)
        wait_until(lambda: copy_gate.devices.queue)
        assert not stub.is_freed(address)
    emptying.result(LIMIT)
    assert stub.is_freed(address) and torch.arange(4.0).to(0).to(1).cpu().tolist() == [0, 1, 2, 3]


def test_release_memory_gives_a_cycles_memory_back(device, stub):
    from accelerate.utils import release_memory

    cycle = [torch.empty(1 << 25, device=device)]
    cycle.append(cycle)
    address = cycle[0].data_ptr()
    del cycle
    release_memory()
    assert stub.is_freed(address)


def test_explain_oom_reads_the_allocators_own_message(device):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.empty(1 << 40, dtype=torch.uint8, device=device)
    assert "1024" in (text := str(ftsafe.explain_oom(caught.value))) or "1.0 TiB" in text or "1.00 TiB" in text


def test_a_pool_runs_each_worker_on_a_stream_of_its_own(device):
    both = threading.Barrier(2, timeout=LIMIT)
    with ftsafe.DevicePool({device: 2}) as pool:
        futures = [pool.submit(lambda: (both.wait(), torch.cuda.current_stream())[1]) for _ in range(2)]
        streams = {future.result(LIMIT) for future in futures}
    assert len(streams - {torch.cuda.default_stream(device)}) == 2 and {each.device for each in streams} == {device}


def test_a_replica_shares_the_weights_and_a_save_has_their_bytes(device, tmp_path):
    from safetensors.torch import load_file

    model = nn.Linear(4, 4)
    want = model.weight.detach().clone()
    replica = ftsafe.per_thread(model.to(device)).get()
    ftsafe.save_sharded(replica.state_dict(), tmp_path)
    assert replica.weight.data_ptr() == model.weight.data_ptr()
    assert torch.equal(load_file(next(tmp_path.glob("*.safetensors")))["weight"], want)


def test_a_move_to_where_the_model_is_does_not_wait_and_one_to_another_gpu_does(two_devices):
    from ftsafe._models.calls import models

    model, futures = nn.Linear(4, 4).cuda(0), []

    def meanwhile(*_):
        elsewhere(lambda: model.cuda().to("cuda").to(0).cuda(0))
        futures.append(spawn(model.to, "cuda:1"))
        wait_until(lambda: models.queue)

    with model.register_forward_pre_hook(meanwhile):
        assert model(torch.ones(4, device=0)).device.index == 0
    assert futures[0].result(LIMIT).weight.device.index == 1


def test_the_checks_start_no_cuda_and_starting_it_loads_the_linalg_library():
    program = """
        import ftsafe.auto, ftsafe, accelerate.utils, torch
        is_loaded = lambda: "libtorch_cuda_linalg" in open("/proc/self/maps").read()
        accelerate.utils.is_cuda_available()
        with ftsafe.isolated(0):
            torch.nn.Linear(2, 2)(torch.rand(2))
        print(torch.cuda.is_initialized(), is_loaded(), torch.ones(1, device="cuda").is_cuda, is_loaded())
    """
    assert run_program(program) == "False False True True"


OPTIONS = {"is_backward": False, "is_inference": True, "stack_traces": [None]}


@pytest.fixture(params=["inductor", "cudagraphs"])
def graphed(request, device):
    """Make a function that replays `function`, by the way in that each backend takes."""
    x = torch.ones(1024, device=device)

    def make(meanwhile=int):
        def function(inputs):
            meanwhile()
            return [inputs.pop() * 2]

        if request.param == "inductor":
            run = compile_fx.cudagraphify(function, [], device_index=device.index, **OPTIONS)
        else:
            run = cudagraph_trees.cudagraphify_impl(function, [x], [], device_index=device.index, **OPTIONS)

        def replayed():
            with torch.cuda.device(device):
                for _ in range(4):
                    torch.compiler.cudagraph_mark_step_begin()
                    (result,) = run([x])
            return result

        return replayed

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        yield make


def test_two_threads_replay_into_their_own_buffers(graphed):
    replayed = graphed()
    mine = replayed()
    assert mine.data_ptr() == replayed().data_ptr() != elsewhere(replayed).data_ptr()


@pytest.mark.skipif(not TREES_ON_THREADS, reason="this torch has graphs for one thread only")
def test_a_result_outlives_its_thread_and_its_graphs_go_with_it(graphed, stub):
    replayed, results = graphed(), []
    (thread := threading.Thread(target=lambda: results.append(replayed()))).start(), thread.join()
    wait_until(lambda: gc.collect() >= 0 and graph_trees._left_behind)
    address = results[0].data_ptr()
    torch.cuda.empty_cache()
    assert not stub.is_freed(address)
    results.clear()
    wait_until(lambda: (gc.collect(), torch.cuda.empty_cache(), stub.is_freed(address))[2])


@pytest.mark.skipif(not TREES_ON_THREADS, reason="this torch has graphs for one thread only")
@pytest.mark.parametrize("is_started_there", [False, True])
def test_a_threads_first_recording_does_not_rewind_the_shared_generator(graphed, device, is_started_there):
    states = []

    def draw():
        states.append(torch.cuda.get_rng_state(device).tolist())
        torch.rand(4, device=device)

    def meanwhile():
        if torch.cuda.is_current_stream_capturing() and is_started_there:
            (thread := threading.Thread(target=draw)).start(), thread.join()
        elif torch.cuda.is_current_stream_capturing():
            elsewhere(draw)

    elsewhere(graphed(meanwhile))
    draw()
    assert len(states) == 2 and states[0] != states[1]
