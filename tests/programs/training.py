"""Ordinary programs that know nothing of ftsafe. Each prints a digest of what it computed."""

import hashlib
import sys
import tempfile

import torch
from torch.utils.data import DataLoader


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()


def with_noise(batch):
    return torch.tensor(batch) + torch.rand(len(batch))


def data_loaders():
    for method in ("fork", "spawn"):
        torch.manual_seed(0)
        yield from DataLoader(range(8), 2, True, num_workers=2, collate_fn=with_noise, multiprocessing_context=method)


def trainer():
    from transformers import Trainer, TrainingArguments

    from ftsafe.stress.models import tiny_llama, token_ids

    model = tiny_llama(attention_dropout=0.1)
    rows = [{"input_ids": token_ids(seed)[0], "labels": token_ids(seed)[0]} for seed in range(16)]
    options = {"use_cpu": True, "bf16": True, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, per_device_train_batch_size=2, report_to=[], **options)
        Trainer(model, arguments, train_dataset=rows).train()
    return model.parameters()


def two_ranks():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    assert accelerator.num_processes == 2
    torch.manual_seed(0)
    model, batches = torch.nn.Linear(4, 1), DataLoader(torch.randn(32, 4), 2, shuffle=True)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), batches)
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    accelerator.end_training()
    return model.parameters()


if __name__ == "__main__":
    digests = [digest(globals()[name]()) for name in sys.argv[1:]]
    sys.stdout.write(f"\nresult {'ftsafe._control' in sys.modules} {'-'.join(digests)}\n")
