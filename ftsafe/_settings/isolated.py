"""The block in which every setting is the request's alone."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from ftsafe._errors import ShimError
from ftsafe._overrides.decorators import decorating
from ftsafe._overrides.environment import own_environment
from ftsafe._settings import attributes, torchs
from ftsafe._settings.flows import Block
from ftsafe._sync.generators import follow_generator
from ftsafe._torch.rng import whole_number


@decorating
def isolated(seed: int | None = None) -> Iterator[None]:
    """Keep every setting that this request makes to itself, and undo them all when the block ends.

    That covers seeds, the default dtype, a tokenizer's language, task and sides, a model's generation config, the
    active adapter, accelerate's state, forward hooks and `os.environ`. Work that the block hands to other threads is
    inside it. With a `seed`, torch, numpy and Python draw as they would alone after being seeded with it. Without one,
    torch draws from a new stream, and the other two have their own once the block seeds them.

    It needs `import ftsafe.auto`. It also works with `async with`, and as a decorator.
    """
    number = None if seed is None else whole_number(seed, "isolated")
    if not torchs.seeders:
        raise ShimError("isolated() needs the shims: add `import ftsafe.auto`, and do not skip torch.settings")
    with ExitStack() as stack:
        stack.callback((block := Block(None)).end)
        block.reaches_callers = False
        block.begin_here()
        follow_generator(block)
        attributes.open_isolated[block] = None
        block.on_close(lambda: attributes.open_isolated.pop(block, None))
        own_environment(block)
        torch.manual_seed(random.SystemRandom().getrandbits(63) if number is None else number)
        if number is not None:
            random.seed(number)
            if "numpy" in sys.modules:
                sys.modules["numpy"].random.seed(number % 2**32)
        yield
