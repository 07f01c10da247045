"""`torch.sim.CUDAGraph` and `torch.sim.graph`: work is recorded instead of run, and replayed on the same memory."""

from functools import partial
from typing import Any, ClassVar

import torch

from ftsafe.stress.simulated_device import streams
from ftsafe.stress.simulated_device.generator import DEFAULTS
from ftsafe.stress.simulated_device.queues import QUEUES, Capture, captures


class CUDAGraph:
    def __init__(self) -> None:
        self._is_complete = False

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        queue = streams.current_stream().queue
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode!r}")
        if not queue.number:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if queue.capture is not None:
            queue.capture.spoil("the stream is capturing already")
        self._state = DEFAULTS[queue.device].state
        self._state.is_capturing, self._state.offset_in_graph = True, 0
        self._capture = queue.capture = Capture(capture_error_mode, queue.device)
        captures.add(self._capture)

    def capture_end(self) -> None:
        captures.discard(self._capture)
        for queue in QUEUES[self._capture.device]:
            if queue.capture is self._capture:
                queue.capture = None
        self._state.is_capturing, self._draws = False, self._state.offset_in_graph
        self._capture.check()
        self._is_complete = True

    def replay(self) -> None:
        if not self._is_complete:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        start = self._state.advance(self._draws) if self._draws else None
        streams.current_stream(self._capture.device).queue.launch(partial(self._run, start))

    def _run(self, start: tuple[int, int] | None) -> None:
        if start is not None:
            self._state.replay_start = start
        with torch.inference_mode():
            for job in self._capture.jobs:
                job()


class graph:
    default_capture_stream: ClassVar[streams.Stream | None] = None

    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: Any = None,
        stream: streams.Stream | None = None,
        capture_error_mode: str = "global",
    ) -> None:
        graph.default_capture_stream = graph.default_capture_stream or streams.Stream()
        self.capture_stream = stream or graph.default_capture_stream
        self._graph, self._mode = cuda_graph, capture_error_mode

    def __enter__(self) -> None:
        torch.sim.synchronize()
        torch.sim.empty_cache()
        self._outer = streams.current_stream()
        streams.set_stream(self.capture_stream)
        self._graph.capture_begin(capture_error_mode=self._mode)

    def __exit__(self, *exc_info: object) -> None:
        self._graph.capture_end()
        streams.set_stream(self._outer)  # as in torch 2.11, not after a spoiled capture
