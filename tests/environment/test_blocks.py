import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from accelerate.utils import clear_environment, patch_environment
from hypothesis import given
from hypothesis import strategies as st

import ftsafe
from ftsafe._overrides.environment_blocks import environment
from support import LIMIT, elsewhere, spawn, wait_until

pytestmark = [pytest.mark.every_stack, pytest.mark.usefixtures("shims")]

variables = st.dictionaries(st.sampled_from(["ft_a", "ft_b", "FT_SET"]), st.integers(0, 2))
wishes = st.lists(st.none() | variables, min_size=1, max_size=5)


@pytest.fixture(autouse=True)
def one_variable_is_set(monkeypatch):
    monkeypatch.setenv("FT_SET", "before")


def block_for(wish):
    return clear_environment() if wish is None else patch_environment(**wish)


@pytest.mark.filterwarnings("ignore::ftsafe.FtsafeWarning")
@given(wishes, st.data())
def test_any_exit_order_restores_the_original_and_keeps_the_open_blocks_values(wishes, data):
    before, blocks = dict(os.environ), {number: block_for(wish) for number, wish in enumerate(wishes)}
    for block in blocks.values():
        block.__enter__()  # one request's, so that blocks which disagree overlap too
    for number in data.draw(st.permutations(list(blocks))):
        blocks.pop(number).__exit__(None, None, None)
        expected = before
        for wish in (wishes[number] for number in blocks):
            expected = {} if wish is None else expected | {name.upper(): str(value) for name, value in wish.items()}
        assert dict(os.environ) == expected


@given(st.lists(st.tuples(st.none() | variables, variables), max_size=4))
def test_one_thread_sees_what_stock_shows_even_with_direct_writes(steps):
    def record():
        seen, before = [], dict(os.environ)
        with ExitStack() as blocks:
            for wish, direct in steps:
                blocks.callback(lambda: seen.append(dict(os.environ)))
                blocks.enter_context(block_for(wish))
                os.environ.update({name.upper(): f"direct {value}" for name, value in direct.items()})
                seen.append(dict(os.environ))
        os.environ.clear()
        os.environ.update(before)
        return seen

    shimmed = record()
    with pytest.MonkeyPatch.context() as patches:
        for block in (clear_environment, patch_environment):
            patches.setattr(block.__wrapped__, "__code__", block.__wrapped__.__wrapped__.__code__)
        assert record() == shimmed


def value_inside(**variables):
    with patch_environment(**variables):
        return os.environ["FT_A"]


def test_blocks_that_agree_share_and_others_wait_their_turn():
    with patch_environment(ft_a=1):
        assert elsewhere(value_inside, ft_a="1", ft_b=2) == "1"
        waiting = spawn(value_inside, ft_a=2)
        wait_until(lambda: environment.queue)
        assert os.environ["FT_A"] == "1"
    assert waiting.result(LIMIT) == "2"


def test_a_block_that_waits_for_a_disagreeing_one_is_warned_not_hung(monkeypatch):
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", "0.05")

    def warned():
        with pytest.warns(ftsafe.FtsafeWarning, match=r"patch_environment\(FT_A\) needs the environment"):
            return value_inside(ft_a=2)

    with patch_environment(ft_a=1):
        assert (elsewhere(warned), os.environ["FT_A"]) == ("2", "1")


@pytest.mark.filterwarnings("error::ftsafe.FtsafeWarning")
def test_two_sharers_that_both_nest_another_value_do_not_deadlock():
    both_inside = threading.Barrier(2)

    def nest(value):
        with patch_environment(ft_a="shared"):
            both_inside.wait(LIMIT)
            return value_inside(ft_a=value), os.environ["FT_A"]

    futures = [spawn(nest, value) for value in "xy"]
    assert [future.result(LIMIT) for future in futures] == [("x", "shared"), ("y", "shared")]


def test_a_value_that_cannot_be_set_leaves_nothing_behind():
    before = dict(os.environ)
    with pytest.raises(ValueError, match="null"), patch_environment(ft_a=1, ft_b="\0"):
        pass
    assert dict(os.environ) == before


def on_a_pool(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def on_a_thread(work):
    results = []
    (thread := threading.Thread(target=lambda: results.append(work()))).start()
    thread.join()
    return results[0]


def on_a_device_pool(work):
    with ftsafe.DevicePool({"cpu": 1}) as pool:
        return pool.submit(work).result()


@pytest.mark.filterwarnings("error::ftsafe.FtsafeWarning")
@pytest.mark.parametrize("second", [on_a_pool, on_a_thread, on_a_device_pool])
@pytest.mark.parametrize("first", [on_a_pool, on_a_thread, on_a_device_pool])
def test_a_block_lends_its_turn_through_a_chain_of_waits(monkeypatch, first, second):
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", "2")
    with patch_environment(ft_a=1):
        assert first(lambda: second(lambda: on_a_pool(lambda: value_inside(ft_a=2)))) == "2"
        assert os.environ["FT_A"] == "1"
