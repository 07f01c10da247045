"""init_empty_weights() gives other threads meta parameters, and two blocks that cross never stop doing so."""

from concurrent.futures import ThreadPoolExecutor

from accelerate import init_empty_weights

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._loading import builds_on_meta
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    with ThreadPoolExecutor(1) as pool:
        with init_empty_weights():
            trial.expect(pool.submit(builds_on_meta).result(), "work handed off from the block got real weights")
        trial.expect(not pool.submit(builds_on_meta).result(), "the worker still gets meta weights after the block")
    check_switch(trial, init_empty_weights, builds_on_meta, "meta parameters")
