"""Fused attention takes its dropout from the generator that all threads share. Opt in with rng."""

import threading
from typing import Any

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import gpu, seeded

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    device, backend = gpu(trial)
    query, count = torch.randn(1, 2, 16, 32).to(device), 20

    def attend() -> Any:
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, query, query, None, False, 0.5)[0]

    def draw() -> Any:
        return torch.rand(8, device=device)

    torch.manual_seed(1)
    attention_alone = [attend() for _ in range(count)]
    torch.manual_seed(2)
    draws_alone = [draw() for _ in range(count)]
    attention: list[Any] = []
    draws: list[Any] = []
    bystanders: list[threading.Thread] = []

    def draw_in_the_middle() -> None:
        backend.during_draw = lambda: None
        bystanders.append(trial.interject(lambda: draws.append(draw())))

    def attend_with_seed() -> None:
        with seeded(trial, 1):
            if hasattr(backend, "during_draw"):  # here a meeting can be forced
                backend.during_draw = draw_in_the_middle
                attention.append(attend())
                bystanders.pop().join()
            both_ready.wait()
            attention.extend(attend() for _ in attention_alone[len(attention) :])

    def draw_beside_it() -> None:
        both_ready.wait()
        draws.extend(draw() for _ in draws_alone[len(draws) :])

    both_ready = threading.Barrier(2, timeout=30)
    torch.manual_seed(2)
    trial.together(attend_with_seed, draw_beside_it)
    trial.expect_equal(attention, attention_alone, "attention dropped other weights than alone")
    trial.expect_equal(draws, draws_alone, "a bystander's stream was disturbed")
