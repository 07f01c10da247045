"""What is known of bitsandbytes' layers, for `_models.facts`."""

from typing import Any

from ftsafe._models import facts
from ftsafe._models.facts import KnownStore, Options


def _is_for_a_backward(context: Any, options: Options) -> bool:
    return any(getattr(context, "needs_input_grad", [True])[:2])


# Each 8-bit product notes its outliers on the layer, and reads them back only to keep them for the gradient.
facts.stores.append(KnownStore("MatMul8bitLt", "idx", matters=_is_for_a_backward, package="bitsandbytes"))
