"""torch's default generators as staged state, so that a request which rewinds one rewinds only its own view of it.

The real generator is what a block draws from, so its draws are stock's even where they bypass the dispatcher, as an
extension's do.
"""

import ctypes
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from random import SystemRandom
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ftsafe._overrides.staged import Staged, Values, View
from ftsafe._process.fork import patching
from ftsafe._torch.cuda import cuda_like, plug_in_type
from ftsafe._torch.rng_devices import shared_generator

PROCESS_GENERATOR = torch._C.default_generator
_CPU = torch.device("cpu")
_entropy = SystemRandom()


class State:
    """Compared without an op, which a dispatch mode would see."""

    def __init__(self, generator: Any) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
            self.tensor = generator.get_state()
            self.address = self.tensor.data_ptr()
            self.bytes = ctypes.string_at(self.address, self.tensor.numel())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self.bytes == other.bytes


class _Recording(View):
    """The view of code whose draws stay drawn and will be made again, so they have to follow one another."""

    def __init__(self, outer: View, devices: Collection[Hashable]) -> None:
        super().__init__(outer, is_used_up=True)
        self.devices = devices


class Generators(Staged):
    is_used_up = True

    def __init__(self, name: str, find: Callable[[], dict[Hashable, Any]]) -> None:
        super().__init__(name)
        self._find = find
        self._do_recordings_draw = False

    def read(self) -> Values:
        return {device: State(generator) for device, generator in self._find().items()}

    def write(self, values: Values) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for device, generator in self._find().items():
                if device in values:
                    generator.set_state(values[device].tensor)

    def guard(self) -> None:
        """`own_view_of_generators` is entered only once the guards are on."""

    def draw(self, device: Hashable, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call with the caller's view on stage."""
        view = self.own_view()
        self._do_recordings_draw |= isinstance(view, _Recording)
        # A recording goes on from the state at which it began, so whoever else would draw from there goes elsewhere.
        # Not in a program whose recordings have never drawn: there the others keep the numbers of their seed.
        if self._do_recordings_draw and (recordings := self._recordings_inside(view, device)):
            with patching:
                generator = self._find()[device]
                if State(generator) in [recording.first_values.get(device) for recording in recordings]:
                    _move_elsewhere(generator, device)
        return function(*args, **kwargs)

    def entered(self, view: View) -> None:
        for device, generator in self._find().items() if isinstance(view, _Recording) else ():
            others = [each for each in self._recordings_inside(view.outer, device) if each is not view]
            is_taken = view.first_values[device] in [other.first_values.get(device) for other in others]
            if is_taken and device in view.devices:  # type: ignore[attr-defined]
                _move_elsewhere(generator, device)
                view.first_values = view.first_values | {device: State(generator)}

    def _recordings_inside(self, view: View | None, device: Hashable) -> list[_Recording]:
        views = self.views.copy()
        return [
            each for each in views if isinstance(each, _Recording) and each.outer is view and device in each.devices
        ]


def _move_elsewhere(generator: Any, device: Any) -> None:
    """Go to an unrelated part of the stream, and keep what `initial_seed()` says."""
    if device.type == "cuda":
        generator.set_offset((generator.get_offset() + 4 * _entropy.getrandbits(56)) % 2**62)
        return
    before = State(generator)
    after = State(generator.manual_seed(_entropy.getrandbits(63)))
    if device == _CPU:
        ctypes.memmove(after.address, before.address, 8)  # the seed, which is only a note there
        generator.set_state(after.tensor)


def _backends() -> dict[str, Any]:
    found = {device_type: cuda_like(device_type) for device_type in ("cuda", plug_in_type())}
    return {name: backend for name, backend in found.items() if backend is not None and backend.is_initialized()}


def is_capturing() -> bool:
    """A thread that captures a graph may not touch the state of a generator, and its draws do not."""
    return any(backend.is_current_stream_capturing() for backend in _backends().values())


def _device_generators() -> dict[Hashable, Any]:
    return {
        torch.device(device_type, index): shared_generator(backend, index)
        for device_type, backend in _backends().items()
        for index in range(len(backend.default_generators))
    }


on_host = Generators("the CPU's default generator", lambda: {_CPU: PROCESS_GENERATOR})
on_devices = Generators("the GPU's default generator", _device_generators)


@contextmanager
def own_view_of_generators(
    what: str, recorded_inputs: object = None, *, may_start_cuda: bool = True, is_inherited: bool = True
) -> Iterator[None]:
    """With `recorded_inputs`, the block's draws on the CPU and on their devices are those of a `_Recording`."""
    with torch._C.DisableTorchFunction():
        devices = {_CPU, *(leaf.device for leaf in tree_leaves(recorded_inputs) if isinstance(leaf, torch.Tensor))}
    covers_devices = (may_start_cuda or _backends()) and not is_capturing()
    with ExitStack() as blocks:
        for generators in [on_host, on_devices] if covers_devices else [on_host]:
            outer = generators.own_view()
            view = View(outer, is_used_up=True) if recorded_inputs is None else _Recording(outer, devices)
            view.is_inherited = is_inherited
            blocks.enter_context(generators.block(what, nullcontext(), view))
        yield
