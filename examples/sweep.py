"""A hyper-parameter sweep in threads, where each run ends with exactly the weights that it gets alone.

ftsafe run examples/sweep.py
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ftsafe
import ftsafe.auto


class Run(NamedTuple):
    seed: int
    learning_rate: float
    precision: str
    accumulation: int


RUNS = [Run(0, 0.01, "no", 1), Run(1, 0.03, "no", 4), Run(2, 0.01, "bf16", 2), Run(3, 0.03, "bf16", 8)]


def train(run: Run) -> tuple[float, torch.Tensor]:
    with ftsafe.isolated(run.seed):  # all that differs from a single-threaded script
        accelerator = Accelerator(cpu=True, mixed_precision=run.precision, gradient_accumulation_steps=run.accumulation)
        inputs = torch.randn(512, 16)
        batches = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8, shuffle=True)
        model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=run.learning_rate)
        model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
        for _ in range(3):
            for x, y in batches:
                with accelerator.accumulate(model):
                    loss = nn.functional.mse_loss(model(x), y)
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
        return loss.item(), nn.utils.parameters_to_vector(model.parameters())


def main() -> int:
    torch.set_num_threads(1)
    with ThreadPoolExecutor(len(RUNS)) as pool:
        results = list(pool.map(train, RUNS))
    verdicts = [torch.equal(weights, train(run)[1]) for run, (_, weights) in zip(RUNS, results, strict=True)]
    for run, (loss, _), is_same in zip(RUNS, results, verdicts, strict=True):
        print(f"{run}: loss {loss:.4f}, {'same as alone' if is_same else 'DIFFERENT'}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
