"""A profile that another thread stops is left half running, which loses its events or crashes the process."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.profiler import ProfilerActivity, profile

from ftsafe.stress import Trial

SHIMS = ["torch.profiler"]


def scenario(trial: Trial) -> None:
    session = profile(activities=[ProfilerActivity.CPU])
    with ThreadPoolExecutor(1) as starter:
        starter.submit(session.start).result()
        starter.submit(torch.sin, torch.ones(3)).result()
        try:
            session.stop()
        except RuntimeError:
            starter.submit(session.stop).result()
        is_on = starter.submit(torch.autograd._profiler_enabled).result()
        trial.expect(not is_on, "the thread that started a profile was left profiling")
    trial.expect("aten::sin" in [event.name for event in session.events()], "a profile lost its events")
