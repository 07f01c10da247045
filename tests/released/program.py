"""A program written against the first release. It must run unchanged on every later one."""

import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import load_file

import ftsafe

assert {name for name, shim in ftsafe.status().items() if shim.state != "off"} == {"accelerate.empty_weights"}
ftsafe.install(only=["Torch", "accelerate"], skip="torch.jit", strict=True)
assert ftsafe.status()["torch.jit"].state == "off"

from accelerate import Accelerator, init_empty_weights  # noqa: E402

with init_empty_weights(), ThreadPoolExecutor(1) as threads:
    assert threads.submit(torch.nn.Linear, 2, 2).result().weight.is_meta

with ftsafe.rng(7), ftsafe.default_dtype("bf16"):
    model = torch.nn.Linear(2, 2)
with ftsafe.default_dtype(torch.bfloat16):
    torch.manual_seed(7)
    assert torch.equal(model.weight, torch.nn.Linear(2, 2).weight)

ones = torch.ones(2)
with ThreadPoolExecutor(2) as threads:
    with ftsafe.exclusive(model, timeout=5):
        stranger = threads.submit(model, ones)
        model.float()
        assert threads.submit(ftsafe.carry(model), ones).result(20).dtype == torch.float32
        assert not stranger.done()
    assert torch.equal(stranger.result(20), ftsafe.per_thread(model).get()(ones))
assert ftsafe.takes_turns(model) == [] and torch.equal(pickle.loads(pickle.dumps(model))(ones), model(ones))

with ftsafe.accelerator_scope():
    assert Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"

with ftsafe.device_lock("cpu", timeout=5), ftsafe.serial_copies():
    assert ones.double().dtype == torch.float64

with ftsafe.DevicePool({"cpu": 2}, "1 MiB", 4, warmup=str) as pool, pool.janitor_paused(), ftsafe.gc_paused("collect"):
    (go := threading.Event()).set()
    assert pool.on("cpu", nbytes="1kB", after=go).submit(pool.current_device).result(20).type == "cpu"
    pool.wait()
    assert pool.stats()["cpu"].done == 1 and ftsafe.collect() >= 0

ftsafe.save_sharded(model.state_dict(), sys.argv[1])
assert torch.equal(load_file(os.path.join(sys.argv[1], "model.safetensors"))["bias"], model.bias)
assert ftsafe.explain_oom("CUDA out of memory. Tried to allocate 2.00 MiB.").requested == 2 << 20

ftsafe.uninstall()
with ftsafe.patched(only="tqdm"):
    assert ftsafe.status()["tqdm.class_lock"].state != "off"
