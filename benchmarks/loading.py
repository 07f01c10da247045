"""Loading SmolLM2: the cost of one load, and how far two threads overlap."""

from contextlib import nullcontext

import torch
import transformers
from harness import SMOL, median_ratio, report, shimmed_over_stock, timer
from huggingface_hub import snapshot_download

import ftsafe

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
folder = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])

for dtype in (torch.bfloat16, torch.float32):  # as stored, and converted

    def load(dtype=dtype):
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    report(f"one load in {dtype}, over stock", f"{shimmed_over_stock([load], 3, 11) - 1:+.1%}", "<= 10%")
    for side, block, target in [("stock", nullcontext, ""), ("ftsafe", ftsafe.patched, ">= 1.3x")]:
        speedup = 2 * median_ratio(timer([load], 2, block), timer([load, load], 2, block), 9)
        report(f"loads in {dtype}, two threads over one, {side}", f"{speedup:.2f}x", target)
