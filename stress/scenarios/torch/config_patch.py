"""One thread's config.patch block changes the compiler's settings in every thread, and crossed blocks leave them on."""

from functools import partial

from torch._dynamo import config

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    check_switch(trial, partial(config.patch, cache_size_limit=99), lambda: config.recompile_limit == 99, "the setting")
    usual = config.get_hash()
    check_switch(trial, partial(config.patch, specialize_int=True), lambda: config.get_hash() != usual, "its hash")
    one_block = config.patch(specialize_int=True)  # as when it decorates a function
    check_switch(trial, lambda: one_block, lambda: config.specialize_int, "a decorator's setting")
