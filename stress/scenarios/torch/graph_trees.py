"""Threads that call a function compiled to CUDA graphs, as by mode="reduce-overhead", get each other's values."""

from collections.abc import Callable
from typing import Any

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import gpu, new_graph


def scenario(trial: Trial) -> None:
    device, backend = gpu(trial)
    # This backend uses the same trees as reduce-overhead does, and spares the run inductor's minute of compiling.
    if backend is torch.cuda:
        compiled = torch.compile(_step, backend="cudagraphs", dynamic=False)
    else:
        compiled = _on_simulated_trees(backend)

    def call(value: int, size: int = 32, meanwhile: Callable[[], object] = lambda: None) -> None:
        backend.set_device(device)
        result = compiled(torch.full((size,), float(value), device=device))
        meanwhile()
        trial.expect_equal(result.tolist(), [value * 3 - 1] * size, "a call got another thread's values")

    try:
        for value in range(3):  # warms up, records and replays
            call(value)
    except Exception as error:
        trial.skip(f"it does not work on one thread either: {type(error).__name__}: {error}")
    call(10, meanwhile=lambda: trial.together(lambda: call(20)))
    trial.together(lambda: call(30, size=48))
    call(40)


def _step(tensor: Any) -> Any:
    return tensor * 3 - 1


def _on_simulated_trees(backend: Any) -> Callable[[Any], Any]:
    """inductor's own cache of recordings and its managers, over graphs of the simulated device."""
    from torch._inductor import cudagraph_trees as trees

    def record(model: Any, inputs: list[Any], *args: Any, device_index: int, **options: Any) -> tuple[Any, Any]:
        trees.get_container(device_index)
        size, buffer, graph = inputs[0], inputs[1].clone(), new_graph(backend)
        with backend.graph(graph, capture_error_mode="thread_local"):
            outputs = model([size, buffer])

        def replay(inputs: list[Any]) -> Any:
            buffer.copy_(inputs[1])
            graph.replay()
            return outputs

        return replay, replay(inputs)

    trees.cudagraphify = record
    options = {"device_index": 0, "is_backward": False, "is_inference": True}
    graphed = trees.cudagraphify_impl(lambda inputs: [_step(inputs[1])], [0, None], (), **options)
    return lambda tensor: graphed([len(tensor), tensor])[0]
