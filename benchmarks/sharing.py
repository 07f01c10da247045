"""How a shared tokenizer and a shared plain model scale on two threads, and what a replica costs."""

import gc
import statistics
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from timeit import timeit

import torch
import transformers
from harness import MINI, SENTENCE, SMOL, median_ratio, report, seconds, timer
from torch import nn

import ftsafe


def tokenizer_scaling(tokenizer):
    texts = [SENTENCE * 4] * 8
    jobs = [
        lambda: tokenizer(texts, truncation=True, max_length=60),
        lambda: tokenizer(texts, padding="max_length", max_length=90),
    ]
    speedup = median_ratio(lambda: sum(seconds([job], 100) for job in jobs), lambda: seconds(jobs, 100), 15)
    report("mixed-option tokenizer, two threads over one", f"{speedup:.2f}x", ">= 1.5x")


class Residual(nn.Module):
    """ResNet's basic block, written as torchvision writes it."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


def plain_model_throughput():
    stem = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    stages = [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]
    blocks = [block for stage in stages for block in (Residual(*stage), Residual(stage[1], stage[1], 1))]
    stock = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)).eval()
    image = torch.randn(1, 3, 64, 64)
    jobs = [lambda: stock(image)] * 2
    ratio = median_ratio(timer(jobs, 30), timer(jobs, 30, ftsafe.patched), 15)
    report("a ResNet-18, two threads' throughput over stock's", f"{ratio:.1%}", ">= 97%")


def replica_cost(model, count=15):
    replicas, kept = ftsafe.per_thread(model), []

    def make_on_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(timeit, lambda: kept.append(replicas.get()), number=1).result()

    duration = statistics.median(make_on_a_new_thread() for _ in range(count))
    report("a replica of SmolLM2, time", f"{duration * 1e3:.0f} ms", "<= 50 ms")
    tracemalloc.start()
    for _ in range(count):
        make_on_a_new_thread()
    gc.collect()
    size = tracemalloc.get_traced_memory()[0] / count + sum(buffer.nbytes for buffer in model.buffers())
    tracemalloc.stop()
    report("a replica of SmolLM2, memory", f"{size / 1e6:.2f} MB", "<= 2 MB")


transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
plain_model_throughput()
with ftsafe.patched():
    tokenizer_scaling(transformers.AutoTokenizer.from_pretrained(MINI))
    replica_cost(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))
