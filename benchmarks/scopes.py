"""The cost of a private random stream, of the device gate on a copy, and of the guards of flags and generators."""

from contextlib import nullcontext

import torch
from harness import median_ratio, report, seconds, timer
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GPT2Config, GPT2LMHeadModel

import ftsafe
from ftsafe._devices.copy_gate import gate_copies
from ftsafe._torch.rng_shared import guard_draws

torch.set_num_threads(1)
config = GPT2Config(vocab_size=128, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=None, pad_token_id=0)
model, prompt = GPT2LMHeadModel(config).eval(), torch.ones(1, 4, dtype=torch.long)


def generate():
    model.generate(prompt, attention_mask=prompt, do_sample=True, max_new_tokens=16)


def generate_privately():
    with ftsafe.rng(0):
        generate()


def enter_and_leave():
    with ftsafe.rng(0):
        pass


ratio = median_ratio(timer([generate_privately], 5), timer([generate], 5), 31)
report("a tiny GPT-2 generate inside rng, over stock", f"{ratio - 1:+.1%}", "<= 5%")
report("entering and leaving rng", f"{seconds([enter_and_leave], 2000) / 2000 * 1e6:.0f} us")

target, source = torch.ones(2), torch.ones(2)
copy = timer([lambda: target.copy_(source)], 20_000)
before = min(copy() for _ in range(9))
gate_copies("cpu")
report(
    "a copy through the device gate (on the CPU key), added",
    f"{(min(copy() for _ in range(9)) - before) / 0.02:.1f} us",
)

query = torch.ones(1, 1, 2, 4)
calls = {
    "attention": lambda: torch.nn.functional.scaled_dot_product_attention(query, query, query),
    "a random op": target.uniform_,
}
timers = {name: timer([call], 20_000) for name, call in calls.items()}
unguarded = {name: min(measure() for _ in range(9)) for name, measure in timers.items()}
with ftsafe.patched():
    with sdpa_kernel(SDPBackend.MATH):
        seconds([nullcontext], 1)  # a second thread
    guard_draws()
    for name, measure in timers.items():
        report(
            f"{name} through its guard, added", f"{(min(measure() for _ in range(9)) - unguarded[name]) / 0.02:.1f} us"
        )
