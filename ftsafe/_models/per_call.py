"""An attribute that a call sets for its own later steps, and that need not make it take a turn.

A property gives each call its own value from when it first reads or sets the attribute. A store also reaches the
object, so between calls, in a copy and in a pickle, all is as on stock.
"""

from typing import Any

from ftsafe._models.gate import outermost_call_with
from ftsafe._torch.eager import never_compiled


@never_compiled
def own_values(owner: object) -> dict[str, Any]:
    """Return the running call's values. Compiled code uses the object's, so such a call takes a turn and has none."""
    if (call := outermost_call_with(owner)) is None or call.signature.is_compiled:
        return {}
    if call.own_values is None:
        call.own_values = {}
    return call.own_values.setdefault(id(owner), {})
