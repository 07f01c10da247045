"""Two threads in forward-mode AD count as nested: they raise, or lose their tangents."""

from threading import Thread
from typing import Any

import torch
from torch.autograd import forward_ad

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    x, others = torch.ones(1), list[Thread]()

    def with_duals() -> None:
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(3 * forward_ad.make_dual(x, x)).tangent
        trial.expect_equal(tangent, 3 * x, "a tangent is wrong")

    def with_jvp() -> None:
        trial.expect_equal(torch.func.jvp(lambda value: 3 * value, (x,), (x,))[1], 3 * x, "a tangent is wrong")

    def double_slowly(value: Any) -> Any:
        others.extend(map(trial.interject, (with_duals, with_jvp)))
        return 2 * value

    with_jvp()
    trial.expect_equal(torch.func.jvp(double_slowly, (x,), (x,))[1], 2 * x, "a tangent is wrong")
    for other in others:
        other.join()
