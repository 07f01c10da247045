"""A generator whose state is a seed and an offset, like CUDA's.

To torch it is a CPU generator, since a Python backend can have none of its own. The kernels know better.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakValueDictionary

import torch

from ftsafe._torch import cuda
from ftsafe.stress.simulated_device.queues import DEVICES, Queue
from ftsafe.stress.simulated_device.streams import is_current_stream_capturing

_lock = threading.Lock()
_by_address: "WeakValueDictionary[int, Generator]" = WeakValueDictionary()


@dataclass
class State:
    seed: int = 0
    offset: int = 0
    is_capturing: bool = False
    offset_in_graph: int = 0
    replay_start: tuple[int, int] = (0, 0)
    """The seed and offset of the replay that is running."""

    def advance(self, steps: int) -> tuple[int, int]:
        with _lock:
            if self.is_capturing and cuda.CAPTURE_TAKES_GENERATOR:
                raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
            self.offset += steps
            return self.seed, self.offset - steps

    def reserve(self, queue: Queue) -> Callable[[], Any]:
        """Take one op's numbers now. The result makes the host generator that gives them, when the op runs."""
        if queue.capture is None:
            seed, offset = self.advance(1)
            return lambda: _host_generator(seed, offset)
        if not self.is_capturing:
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
        step, self.offset_in_graph = self.offset_in_graph, self.offset_in_graph + 1
        return lambda: _host_generator(self.replay_start[0], self.replay_start[1] + step)


class Generator(torch.Generator):
    state: State

    def __new__(cls, device: Any = None) -> Self:
        if is_current_stream_capturing():
            raise RuntimeError("Cannot construct a new generator during CUDA graph capture.")
        return cls._of(State())

    def __init__(self, device: Any = None) -> None:
        pass

    @classmethod
    def _of(cls, state: State) -> Self:
        generator: Self = super().__new__(cls)
        generator.state = state
        _by_address[generator._cdata] = generator
        return generator

    def manual_seed(self, seed: int) -> Self:
        self.state.seed, self.state.offset = seed % 2**64, 0
        return self

    def initial_seed(self) -> int:
        return self.state.seed

    def get_state(self) -> Any:
        packed = self.state.seed.to_bytes(8, "little") + self.state.offset.to_bytes(8, "little")
        return torch.tensor(list(packed), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: Any) -> Self:
        packed = bytes(new_state.tolist())
        self.state.seed, self.state.offset = int.from_bytes(packed[:8], "little"), int.from_bytes(packed[8:], "little")
        return self

    def graphsafe_get_state(self) -> Self:
        return self._of(self.state)

    def graphsafe_set_state(self, other: Self) -> Self:
        self.state = other.state
        return self


DEFAULTS = tuple(Generator() for _ in range(DEVICES))
"""What the kernels draw from. As on CUDA, rebinding `torch.sim.default_generators` does not change that."""


def recognised(given: Any) -> Generator:
    """The dispatcher gives a kernel a plain `torch.Generator` in the place of ours."""
    if (generator := _by_address.get(given._cdata)) is None:
        raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
    return generator


def _host_generator(seed: int, offset: int) -> Any:
    return torch.Generator("cpu").manual_seed(hash((seed, offset)))
