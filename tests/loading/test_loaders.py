import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, LlamaForCausalLM

import ftsafe
from ftsafe._sync import request
from ftsafe.stress.models import tiny_llama, token_ids
from ftsafe.stress.trial import identical
from support import CHECKOUT, LIMIT, elsewhere, run_program, run_python, spawn

pytestmark = pytest.mark.every_stack


@pytest.fixture
def folder(tmp_path):
    tiny_llama(tie_word_embeddings=True).save_pretrained(tmp_path, max_shard_size="20KB")
    return tmp_path


def all_tensors(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


@pytest.mark.slow
def test_real_models_loaded_at_once_equal_stock_loads_while_another_thread_serves():
    jobs = [
        (AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", torch.bfloat16),
        (AutoModelForCausalLM, "distilbert/distilgpt2", torch.float16),
        (AutoModel, "sentence-transformers/all-MiniLM-L6-v2", torch.float64),
    ]

    def load(kind, name, dtype):
        return all_tensors(kind.from_pretrained(name, dtype=dtype))

    stock, served, done = [load(*job) for job in jobs], tiny_llama(), threading.Event()
    answer = served(token_ids(0)).logits

    def serve():
        verdicts = []
        while not done.is_set():
            fresh = nn.Linear(2, 2).weight
            verdicts += [
                identical(served(token_ids(0)).logits, answer),
                fresh.dtype == torch.float32,
                not fresh.is_meta,
            ]
        return verdicts

    with ftsafe.patched():
        serving = spawn(serve)
        try:
            loaded = [future.result(150) for future in [spawn(load, *job) for job in jobs]]
        finally:
            done.set()
        assert set(serving.result(LIMIT)) == {True}
        assert not [shim.reason for shim in ftsafe.status().values() if "takes turns" in shim.reason]
    assert identical(loaded, stock)


@pytest.mark.slow
def test_a_sample_of_all_architectures_builds_as_on_stock():
    sample = ["albert", "bart", "clip", "convnext", "levit", "mamba", "mobilevit", "swin", "t5", "whisper"]
    if not transformers.__version__.startswith("4."):  # 4 swaps its layers' forwards, so it rightly takes turns there
        sample.append("gpt_neox")
    done = run_python(CHECKOUT / "tools" / "architectures.py", *sample)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(f"{len(sample)} match")


def test_device_maps_and_parallel_shards_load_as_on_stock(folder, monkeypatch):
    monkeypatch.setenv("HF_ENABLE_PARALLEL_LOADING", "true")
    device_map = {"model.embed_tokens": "cpu", "lm_head": "cpu", "model.layers": "disk", "model.norm": "cpu"}
    device_map["model.rotary_emb"] = "cpu"

    def logits(dtype):
        options = {"device_map": device_map, "offload_folder": folder / str(dtype)}
        return LlamaForCausalLM.from_pretrained(folder, dtype=dtype, **options)(token_ids(0)).logits

    dtypes = [torch.bfloat16, torch.float32, torch.float64]
    stock = list(map(logits, dtypes))
    with ftsafe.patched(), ThreadPoolExecutor(3) as pool:
        assert identical(list(pool.map(logits, dtypes)), stock)


def test_adapters_load_side_by_side(folder):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(LlamaForCausalLM.from_pretrained(folder), config).save_pretrained(folder / "adapter")

    def logits(dtype):
        base = LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
        return peft.PeftModel.from_pretrained(base, folder / "adapter", low_cpu_mem_usage=True)(token_ids(0)).logits

    dtypes = [torch.bfloat16, torch.float32] * 3
    stock = list(map(logits, dtypes))
    with ftsafe.patched(), ThreadPoolExecutor(3) as pool:
        assert identical(list(pool.map(logits, dtypes)), stock)


def test_a_pool_builds_meta_weights_inside_the_block_and_real_ones_after(shims):
    with ThreadPoolExecutor(2) as pool:
        with init_empty_weights():
            assert all(pool.map(lambda size: nn.Linear(size, size).weight.is_meta, range(1, 9)))
        assert not any(pool.map(lambda size: nn.Linear(size, size).weight.is_meta, range(1, 9)))


class Interrupted(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        raise KeyboardInterrupt


def truncated(folder):
    shard = max(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:100])
    LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "load",
    [
        truncated,
        lambda folder: LlamaForCausalLM.from_pretrained(folder, dtype=torch.int8),
        lambda folder: LlamaForCausalLM.from_pretrained(folder, dtype=torch.float8_e4m3fn),
        lambda folder: Interrupted.from_pretrained(folder, dtype=torch.bfloat16),
    ],
)
def test_a_load_that_fails_raises_upstreams_error_and_leaves_no_scope(folder, load):
    def snapshot():
        watched = nn.Module.register_parameter, nn.init.normal_, transformers.PreTrainedModel.tie_weights
        return (
            watched,
            torch.linspace,
            torch.get_default_dtype,
            torch.ones(1).dtype,
            torch._C._len_torch_function_stack(),
        )

    with pytest.raises(BaseException) as stock:
        load(folder)
    with ftsafe.patched():
        before = snapshot()
        with pytest.raises(stock.type) as shimmed:
            load(folder)
        assert (str(shimmed.value), snapshot(), request.current()) == (str(stock.value), before, ())


def test_a_bystander_compiles_while_another_thread_is_inside_a_loaders_scopes(shims):
    def function(x):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            x = x + torch.linspace(0, 1, 2)
        return x + torch.ones(2, dtype=torch.get_default_dtype())

    switches = getattr(transformers.modeling_utils, "init", None)
    blocks = [ftsafe.default_dtype("bf16"), getattr(switches, "meta_device_safe_creation_ops", init_empty_weights)()]
    with ThreadPoolExecutor(1) as loader:
        for block in blocks:
            loader.submit(block.__enter__).result()
        try:
            assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(2)).tolist() == [1, 2]
        finally:
            for block in reversed(blocks):
                loader.submit(block.__exit__, None, None, None).result()
    assert elsewhere(function, torch.zeros(2)).dtype == torch.float32


def test_a_library_imported_during_a_load_keeps_the_real_initialisers():
    run_program("""
        import threading, torch, ftsafe.auto
        from ftsafe._overrides.overrides import Overrides

        real = torch.nn.init.normal_
        with Overrides() as scope:
            scope.override(torch.nn.init, "normal_", print)
            from transformers import modeling_utils
        assert getattr(modeling_utils, "init", modeling_utils).TORCH_INIT_FUNCTIONS["normal_"] is real
    """)
