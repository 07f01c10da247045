"""Two gloo ranks train on stock, through the gate, and inside device_lock. All three must end alike."""

import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as distributed
from torch import nn

import ftsafe
from ftsafe._devices.copy_gate import gate_copies


def train(rank, block=nullcontext):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        with block():
            optimizer.zero_grad()
            model(torch.randn(6, 4) + rank + step).square().mean().backward()
            optimizer.step()
            distributed.all_gather([torch.empty(2), torch.empty(2)], torch.ones(2))  # copies on gloo's threads
    return torch.cat([parameter.flatten() for parameter in model.parameters()])


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    stock = train(rank)
    gate_copies("cpu")
    assert torch.equal(train(rank), stock)
    assert torch.equal(train(rank, lambda: ftsafe.device_lock("cpu")), stock)
    distributed.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # once, before the fork

    torch.multiprocessing.start_processes(main, args=(sys.argv[1],), nprocs=2, start_method="fork")
