"""A private random stream for one request.

Swapping the global generator's state under a lock would corrupt bystanders. Instead the request gets a generator of
its own: `rng_kernels` hands it to every random op, and torch's seeding functions find it as the default.
"""

import operator
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from ftsafe._overrides.decorators import decorating
from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import out_of_sight
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._sync.request import WhileInUse, lookup
from ftsafe._torch.host_random import private_once_seeded
from ftsafe._torch.rng_devices import DeviceGenerators
from ftsafe._torch.rng_kernels import GENERATOR, drawing_privately, privately
from ftsafe._torch.rng_shared import PRIVATELY
from ftsafe._torch.shared_generators import PROCESS_GENERATOR


@decorating
def rng(seed: int) -> Iterator[Any]:
    """Draw torch's random numbers on the CPU and CUDA, until the block ends, as if alone after `manual_seed(seed)`.

    Other threads' streams are untouched, also by `manual_seed` and `fork_rng` inside the block. Gives the private
    CPU `torch.Generator`. Python's and numpy's global generators become private once the block seeds them.

    It covers initialisation, dropout, sampling, DataLoader shuffling and worker seeds, checkpointing and compiled code,
    which compiles once more inside it. A `generator=` that you pass stays yours. Work that the block hands to other
    threads shares its stream, so give each task a block of its own.
    """
    stream = Stream(whole_number(seed, "rng"))
    with Overrides(in_other_threads=drawing_privately) as scope, drawing_privately():
        scope.lasts, scope.reaches_callers = True, False
        private_once_seeded(scope)
        stream.put_in_place(scope)
        yield stream.generator


class Stream:
    def __init__(self, seed: int) -> None:
        self.generator, self._on_devices = torch.Generator(device="cpu").manual_seed(seed), DeviceGenerators(seed)

    def put_in_place(self, scope: Overrides) -> None:
        """The scope's threads also have to be `drawing_privately`."""
        _make_default_generator_request_aware()
        scope.values.update({GENERATOR: self.generator, PRIVATELY: privately})
        scope.override(torch.random, "default_generator", self.generator)
        self._on_devices.put_in_place(scope)


def whole_number(seed: Any, caller: str) -> int:
    try:
        number = int(seed) if isinstance(seed, str) else operator.index(seed)
    except (TypeError, ValueError) as error:
        pass_on_interruption(error)
        raise TypeError(f"{caller}() takes a whole number as its seed, not {seed!r}") from None
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"a seed must fit in 64 bits, and {number} does not")
    return number


@cache
def _make_default_generator_request_aware() -> None:
    """Serve `torch.default_generator` from the module's `__getattr__`, which costs torch's other names nothing."""
    namespace = vars(torch)
    with WhileInUse.lock:
        if namespace.get("default_generator") is not PROCESS_GENERATOR:
            return
        stock = namespace["__getattr__"]

        @out_of_sight
        def get_attribute(name: str) -> Any:
            return lookup(GENERATOR, PROCESS_GENERATOR) if name == "default_generator" else stock(name)

        namespace["__getattr__"] = get_attribute
        del namespace["default_generator"]
