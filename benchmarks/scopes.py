"""The cost of a private random stream, and of the device gate on one copy."""

import torch
from harness import median_ratio, report, seconds, timer
from transformers import GPT2Config, GPT2LMHeadModel

import ftsafe
from ftsafe._devices.copy_gate import gate_copies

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
report("a tiny GPT-2 generate inside rng, over stock", f"{ratio - 1:+.1%}", "<= 10%")
report("entering and leaving rng", f"{seconds([enter_and_leave], 2000) / 2000 * 1e6:.0f} us")

target, source = torch.ones(2), torch.ones(2)
copy = timer([lambda: target.copy_(source)], 20_000)
before = min(copy() for _ in range(9))
gate_copies("cpu")
report(
    "a copy through the device gate (on the CPU key), added",
    f"{(min(copy() for _ in range(9)) - before) / 0.02:.1f} us",
)
