"""One thread's dispatch mode tells every thread that it is inside one, and crossed modes leave it so."""

from torch.utils import _python_dispatch
from torch.utils.flop_counter import FlopCounterMode

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    is_in_a_mode = _python_dispatch.is_in_torch_dispatch_mode
    check_switch(trial, lambda: FlopCounterMode(display=False), is_in_a_mode, "the flag of a dispatch mode")
