"""The private generators of one `rng` block on CUDA.

They are made at the first draw, so that a block which stays on the CPU never starts CUDA. torch's seeding functions
and checkpointing find them in `torch.cuda.default_generators`, which answers for the request that looks.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ftsafe._overrides.overrides import Overrides
from ftsafe._process.fork import patching
from ftsafe._sync.object_locks import locked
from ftsafe._sync.request import lookup
from ftsafe._torch.cuda import cuda_like, plug_in_type

DEVICE_GENERATORS = "private device generators"

_prepared: set[Any] = set()


class DeviceGenerators:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._ready: dict[str, tuple[Any, ...]] = {}
        self._made: dict[str, tuple[Any, ...]] = {}
        self._seeding: list[Callable[[], object]] = []

    def put_in_place(self, scope: Overrides) -> None:
        scope.values[DEVICE_GENERATORS] = self
        scope.override(torch.cuda.random, "_lazy_call", self._seed_cuda)
        for device_type in ("cuda", plug_in_type()):
            _prepare(device_type)

    def of(self, device_type: str) -> tuple[Any, ...] | None:
        """Return one generator for each device of the type, or None where the shared ones have to serve."""
        backend = cuda_like(device_type)
        # While CUDA starts, it runs the seeding that was asked for outside the block. A graph keeps the generator
        # that it was captured with, and is replayed by other requests.
        if backend is None or not backend.is_initialized() or backend.is_current_stream_capturing():
            return None
        return self._ready.get(device_type) or self._make(device_type, backend)

    def _make(self, device_type: str, backend: Any) -> tuple[Any, ...]:
        _prepare(device_type)
        with locked(self):
            if device_type not in self._made:  # the seeding below comes back here
                kind, indices = getattr(backend, "Generator", torch.Generator), range(len(backend.default_generators))
                made = tuple(kind(torch.device(device_type, index)).manual_seed(self._seed) for index in indices)
                self._made[device_type] = made
                while self._seeding and device_type == "cuda":
                    self._seeding.pop(0)()
                self._ready[device_type] = made
            return self._made[device_type]

    def _seed_cuda(self, seeding: Callable[[], object], **kind: Any) -> None:
        """Left to torch, seeding that comes before CUDA has started would be done later, to the shared generators."""
        with locked(self):
            if not torch.cuda.is_initialized():
                self._seeding = [seeding] if kind.get("seed_all") else [*self._seeding, seeding]
                return
        seeding()


class _ByRequest(tuple[Any, ...]):
    device_type: str

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if (private := self._private()) is None else private[index]

    def __iter__(self) -> Iterator[Any]:
        return super().__iter__() if (private := self._private()) is None else iter(private)

    def _private(self) -> tuple[Any, ...] | None:
        block: DeviceGenerators | None = lookup(DEVICE_GENERATORS)
        return None if block is None else block.of(self.device_type)


def shared_generator(backend: Any, index: int) -> Any:
    return tuple.__getitem__(backend.default_generators, index)


def _prepare(device_type: str) -> None:
    def answer_by_request() -> None:
        if not isinstance(backend.default_generators, _ByRequest):
            generators = _ByRequest(backend.default_generators)
            generators.device_type = device_type
            with patching:
                backend.default_generators = generators

    if (backend := cuda_like(device_type)) is None or backend in _prepared:
        return
    if device_type == "cuda":
        torch.cuda._lazy_call(answer_by_request)  # starting CUDA replaces the tuple
    else:
        answer_by_request()
    _prepared.add(backend)
