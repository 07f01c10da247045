import copy
import ctypes
import multiprocessing.util
import os
import pickle
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from accelerate.utils import clear_environment, patch_environment
from hypothesis import given
from hypothesis import strategies as st

import ftsafe
from ftsafe._overrides.environment import environment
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


def in_c(name):
    getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
    return (value := getenv(name.encode())) and value.decode()


READS = [
    os.getenv,
    lambda name: os.environ.copy().get(name),
    lambda name: dict(os.environ.items()).get(name),
    lambda name: copy.deepcopy(os.environ).get(name),
    lambda name: (value := os.environb.get(name.encode())) and value.decode(),
    lambda name: os.environ[name] if repr(name) in repr(os.environ) else None,
    lambda name: os.environ[name] if len(os.environ) > len([*filter(name.__ne__, os.environ)]) else None,
]


def by_fork(command):
    return os.spawnv(os.P_WAIT, "/bin/sh", ["sh", "-c", command])


def by_multiprocessing(command):
    return os.waitpid(multiprocessing.util.spawnv_passfds(b"/bin/sh", ["sh", "-c", command], []), 0)[1]


CHILDREN = [
    lambda command: subprocess.call(command, shell=True),
    lambda command: subprocess.call(command, shell=True, close_fds=False),
    lambda command: subprocess.call(command, shell=True, preexec_fn=os.getpid),
    lambda command: os.system(command),
    by_fork,
    by_multiprocessing,
]


def assert_sees(name, value):
    assert [read(name) for read in READS] == [value] * len(READS)
    command = f'test "${{{name}-unset}}" = "{value or "unset"}"'
    assert [start(command) for start in CHILDREN] == [0] * len(CHILDREN)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("wish", "inside"), [({"ft_set": "mine"}, "mine"), (None, None)])
def test_only_its_request_sees_a_block_and_what_others_write_outlasts_it(wish, inside):
    with block_for(wish):
        elsewhere(assert_sees, "FT_SET", "before")
        elsewhere(os.environ.__setitem__, "FT_SET", "theirs")
        elsewhere(assert_sees, "FT_SET", "theirs")
        assert_sees("FT_SET", inside)
        assert in_c("FT_SET") == inside
    assert os.environ["FT_SET"] == in_c("FT_SET") == "theirs"
    with block_for(wish):
        elsewhere(os.environ.pop, "FT_SET")
        assert os.environ.get("FT_SET") == in_c("FT_SET") == inside
    assert os.environ.get("FT_SET") is in_c("FT_SET") is None


def test_the_functions_of_os_still_pickle():
    assert pickle.loads(pickle.dumps([os.system, os.putenv])) == [os.system, os.putenv]


def test_a_bystanders_child_keeps_what_only_c_knows():
    os.putenv("FT_IN_C", "1")
    with patch_environment(ft_a=1):
        assert elsewhere(subprocess.call, 'test "$FT_IN_C$FT_A" = 1', shell=True) == 0
    os.unsetenv("FT_IN_C")


@pytest.mark.skipif(not hasattr(os, "reload_environ"), reason="came with Python 3.14")
def test_a_bystander_that_reloads_does_not_take_the_block_in():
    with patch_environment(ft_a=1):
        elsewhere(os.reload_environ)
    assert "FT_A" not in os.environ and os.environ["FT_SET"] == "before"


def test_what_is_set_inside_a_cleared_environment_leaves_the_real_one_too():
    with clear_environment():
        os.environ["FT_A"] = "1"
        assert in_c("FT_A") == "1"
        os.environ.clear()
        assert in_c("FT_A") is None
        os.environ["FT_A"] = "2"
    assert (in_c("FT_A"), in_c("FT_SET")) == (None, "before")


def test_a_stand_in_for_the_environment_is_patched_as_on_stock(monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(os, "environ", stand_in := {})
        with patch_environment(ft_a=1):
            assert stand_in == {"FT_A": "1"}


def test_compiled_code_reads_its_own_requests_value():
    import torch

    scaled = torch.compile(lambda x: x * int(os.environ.get("FT_A", "1")), backend="eager", fullgraph=True)
    with patch_environment(ft_a=2):
        assert scaled(torch.ones(())) == 2
    assert scaled(torch.ones(())) == 1


@pytest.mark.parametrize("walk", [dict, lambda environ: environ.copy(), lambda environ: dict(environ.items())])
def test_a_worker_copies_the_environment_while_its_block_ends(walk, monkeypatch):
    listed, ended, decode, stock = threading.Event(), threading.Event(), os.environ.decodekey, os.environ._data

    def decode_after_the_end(name):
        listed.set()
        ended.wait(LIMIT)
        return decode(name)

    with ThreadPoolExecutor(1) as pool:
        with patch_environment(ft_a=1):
            monkeypatch.setattr(os.environ, "decodekey", decode_after_the_end)
            future = pool.submit(lambda: (walk(os.environ), os.getenv("FT_A")))
            assert listed.wait(LIMIT)
        ended.set()
        assert future.result(LIMIT) == (dict(os.environ) | {"FT_A": "1"}, None)
        assert os.environ._data is stock


def test_a_worker_that_only_listed_a_block_does_not_read_it_after_its_end():
    listed, ended = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with patch_environment(ft_a=1):
            future = pool.submit(lambda: (list(os.environ), listed.set(), ended.wait(LIMIT), os.getenv("FT_A")))
            assert listed.wait(LIMIT)
        ended.set()
        names, *_, value = future.result(LIMIT)
    assert ("FT_A" in names, value) == (True, None)


def test_a_deep_copy_can_stand_in_for_the_environment(monkeypatch):
    with monkeypatch.context() as mocked:
        mocked.setattr(os, "environ", copy.deepcopy(os.environ))
        with patch_environment(ft_a=1):
            assert os.environ["FT_A"] == "1"
    monkeypatch.setenv("FT_B", "2")
    assert os.environb[b"FT_B"] == b"2"


def test_a_child_gets_what_c_code_set_inside_the_block():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result(LIMIT)
        with patch_environment(ft_a=1):
            ctypes.CDLL(None).setenv(b"FT_A", b"2", 1)
            assert subprocess.check_output("echo $FT_A", shell=True, timeout=LIMIT) == b"2\n"


def test_system_reports_its_failures_as_on_stock():
    def statuses():
        too_long, handler = os.system(":" + " " * 2**22), signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            return too_long, os.system("true")
        finally:
            signal.signal(signal.SIGCHLD, handler)

    with ThreadPoolExecutor(1) as pool, patch_environment(ft_a=1):
        pool.submit(int).result(LIMIT)
        assert statuses() == (127 << 8, -1)
