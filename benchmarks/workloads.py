"""The single-threaded workloads whose overhead has a target."""

from typing import NamedTuple

import torch
import transformers
from harness import MINI, SENTENCE, SMOL, folder_of

from ftsafe.stress.models import tiny_llama, token_ids


class Workload(NamedTuple):
    name: str
    job: object
    repeats: int
    target_percent: float
    costliest: tuple[str, ...] = ()
    """Shims to count it without as well, each in addition to those before it."""


def training_step(model, ids):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    @torch.enable_grad()
    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def mlp_step():
    layers = [torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 128), torch.nn.ReLU()]
    model, loss = torch.nn.Sequential(*layers, torch.nn.Linear(128, 10)), torch.nn.CrossEntropyLoss()
    optimizer, inputs, labels = torch.optim.SGD(model.parameters(), lr=0), torch.randn(32, 64), torch.arange(32) % 10

    @torch.enable_grad()
    def step():
        loss(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def workloads():
    transformers.logging.disable_progress_bar()
    tiny, ids = tiny_llama(), token_ids(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINI)
    mini = transformers.AutoModel.from_pretrained(MINI)
    smol = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    folder = folder_of(SMOL)

    def generate():
        return smol.generate(ids, min_new_tokens=4, max_new_tokens=4, do_sample=False)

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    return [
        Workload(
            "a tiny Llama forward", lambda: tiny(ids), 50, 0.5, ("torch.every_module", "transformers.shared_model")
        ),
        Workload("a training step of a small MLP", mlp_step(), 50, 0.5, ("torch.every_module",)),
        Workload("a tokenizer call", lambda: tokenizer(SENTENCE), 500, 3),
        Workload("MiniLM encode", lambda: mini(**tokenizer(SENTENCE, return_tensors="pt")), 5, 1),
        Workload("a training step", training_step(tiny_llama(hidden_size=256).train(), token_ids(0, 64)), 5, 1),
        Workload("SmolLM2 generate", generate, 2, 1),
        Workload("a load of SmolLM2", load, 3, 3, ("transformers.dtype",)),
    ]
