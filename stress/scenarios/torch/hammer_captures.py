"""Sixteen threads capture and replay graphs, draw, read results and synchronize."""

from collections import defaultdict
from typing import Any

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import gpu, hammer_against_serial, new_graph

SHIMS = ["torch.graph_capture"]
CAPTURES_EACH = 8
"""Graphs are kept, so a long run goes on with replays."""


def scenario(trial: Trial) -> None:
    device, backend = gpu(trial)
    captured: defaultdict[int, list[Any]] = defaultdict(list)

    def work(number: int) -> Any:
        source = torch.ones(64, device=device)
        source * 2 + 1  # a kernel's first launch loads it, which may wait for the device
        if number % 2:
            backend.synchronize()
            return torch.randperm(64, device=device).sum().item()
        if len(captured[number]) < CAPTURES_EACH:
            with backend.graph(graph := new_graph(backend)):
                result = source * number + 1
            captured[number].append((graph, source, result))
        graph, source, result = captured[number][-1]
        source.fill_(3)
        graph.replay()
        return result.tolist()

    hammer_against_serial(trial, device, work, "a thread got another result than alone")
