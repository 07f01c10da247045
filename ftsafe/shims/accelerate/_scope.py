"""accelerate's shared state, made private to a block."""

from collections.abc import Iterator

import accelerate.state  # noqa: F401 (the views find it in sys.modules)

from ftsafe._overrides.decorators import decorating
from ftsafe._overrides.environment import private_environment
from ftsafe._overrides.overrides import Overrides
from ftsafe.shims.accelerate._views import KINDS, VARIABLES, VIEW, View, slots


@decorating
def accelerator_scope() -> Iterator[None]:
    """Give this request fresh accelerate state until the block ends, as if it were alone in a new process.

    Make the `Accelerator` (or `Trainer`) inside the block, and use it there. Runs in other threads can then have
    another precision and gradient accumulation. The variables through which `TrainingArguments` sets the precision and
    the compiler are private too; a `torch.distributed` process group is not. Add `rng` for a private random stream.
    """
    view = View({kind: {} for kind in KINDS})
    with Overrides({VIEW: view}) as scope, private_environment(VARIABLES) as environment:
        scope.reaches_callers = environment.reaches_callers = False
        slots.use_for(scope)
        yield
