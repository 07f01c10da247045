"""The explorer on small programs whose every interleaving is known."""

import itertools
import os
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftsafe.stress import TokenError, explore
from ftsafe.stress.explorer import sleepers, tokens
from ftsafe.stress.explorer.schedule import Schedule, Switch
from support import run_python

pytestmark = [pytest.mark.every_stack, pytest.mark.slow]

OLD_LOCK = threading.Lock()


def fresh():
    return SimpleNamespace(
        count=0, flag=False, a=threading.Lock(), b=threading.Lock(), changed=threading.Condition(), log=[]
    )


def add(state):
    seen = state.count
    state.count = seen + 1


def add_in_one_line(state):
    state.count += 1


def add_with_a_nap(state):
    seen = state.count
    time.sleep(0.001)
    state.count = seen + 1


def add_under_lock(state):
    with OLD_LOCK:
        add(state)


def counted(total):
    return lambda state: state.count == total


def raise_flag(state):
    state.flag = True


@pytest.mark.parametrize(
    "thread", [add, add_in_one_line, add_with_a_nap, lambda state: setattr(state, "count", identity(state.count) + 1)]
)
def test_a_lost_update_is_found_with_one_switch_and_replays(thread):
    program = partial(explore, thread, thread, setup=fresh, check=counted(2))
    failure = program().failure
    assert (failure.kind, failure.switches) == ("check", 1)
    assert [stretch.thread for stretch in failure.interleaving] == [0, 1, 0]
    assert all(program(replay=failure.token).failure.token == failure.token for _ in range(5))


def identity(value):
    return value


def test_a_failure_shows_each_threads_source_lines():
    text = str(explore(add, add, setup=fresh, check=counted(2)))
    assert text.count("seen = state.count") == 2
    assert "preempted before test_explorer.py" in text
    assert "replay='ft1-" in text


def test_a_lock_made_before_the_run_clears_the_race():
    found = explore(add_under_lock, add_under_lock, setup=fresh, check=counted(2), schedules=500)
    assert found.failure is None
    assert found.exhaustive
    assert "Exhaustive" in found.coverage
    assert "in C" in found.coverage


@pytest.mark.parametrize("lengths", [(3, 3), (2, 2, 1)])
def test_exhaustive_means_every_order(lengths):
    def writer(name, length):
        namespace = {}
        exec("def write(state):\n" + f" state.log.append({name!r})\n" * length, namespace)
        return namespace["write"]

    orders = set()
    threads = map(writer, "abc", lengths)
    found = explore(*threads, setup=fresh, check=lambda state: orders.add(tuple(state.log)), schedules=1000)
    assert found.exhaustive
    assert orders == set(itertools.permutations("".join(map(str.__mul__, "abc", lengths))))


def test_a_spent_budget_is_not_called_exhaustive():
    def long(state):
        for number in range(50):
            state.log.append(number)

    found = explore(long, long, setup=fresh, schedules=10)
    assert (found.failure, found.exhaustive, found.schedules) == (None, False, 10)


def test_a_race_of_three_threads():
    def first(state):
        state.count = 1
        state.count = 0

    def second(state):
        if state.count:
            state.flag = True
            state.flag = False

    def third(state):
        assert not state.flag

    failure = explore(first, second, third, setup=fresh, schedules=2000).failure
    assert isinstance(failure.error, AssertionError)
    assert failure.switches == 2


@pytest.mark.parametrize("seed", range(3))
def test_a_failure_in_a_long_program_shrinks_to_the_fewest_switches(seed):
    def pad():
        for _ in range(30):
            pass

    def swap(state, value):
        pad()
        saved, state.count = state.count, value
        pad()
        state.count = saved

    threads = lambda state: (pad(), swap(state, 1)), lambda state: (swap(state, 2), pad())
    found = [explore(*threads, setup=fresh, check=counted(0), seed=seed, schedules=500) for _ in range(2)]
    assert found[0].failure.switches == 2
    assert found[0].failure.token == found[1].failure.token


def test_locks_taken_in_opposite_orders_deadlock_with_both_stacks():
    def forwards(state):
        with state.a:
            state.b.acquire()
            state.b.release()

    def backwards(state):
        with state.b:
            state.a.acquire()
            state.a.release()

    failure = explore(forwards, backwards, setup=fresh, schedules=100).failure
    assert failure.kind == "deadlock"
    one, two = failure.stacks.values()
    assert "state.b.acquire()" in one
    assert "state.a.acquire()" in two


def notify(state):
    with state.changed:
        state.flag = True
        state.changed.notify_all()


def test_a_lost_wake_up_is_found_and_its_fix_is_cleared():
    def careless(state):
        if not state.flag:
            with state.changed:
                state.changed.wait()

    def careful(state):
        with state.changed:
            while not state.flag:
                state.changed.wait()

    assert explore(careless, notify, setup=fresh, schedules=100).failure.kind == "deadlock"
    cleared = explore(careful, notify, setup=fresh, schedules=500)
    assert (cleared.failure, cleared.exhaustive) == (None, True)


def test_a_wait_with_a_time_limit_is_no_deadlock():
    found = explore(lambda: threading.Event().wait(0.3), lambda: None, schedules=2)
    assert (found.failure, found.exhaustive) == (None, False)


def test_a_blocked_queue_reader_is_woken():
    found = explore(lambda box: box.get(), lambda box: box.put(1), setup=queue.SimpleQueue, schedules=100)
    assert found.failure is None


def test_worker_threads_are_scheduled_too():
    def through_pool(task):
        def thread(state):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(task, state).result()

        return thread

    racy, sound = through_pool(add), through_pool(add_under_lock)
    failure = explore(racy, racy, setup=fresh, check=counted(2), schedules=100).failure
    assert "started by thread 1" in str(failure)
    assert explore(racy, racy, setup=fresh, check=counted(2), replay=failure.token).failure
    assert explore(sound, sound, setup=fresh, check=counted(2), schedules=40).failure is None


def test_a_worker_that_setup_starts_is_scheduled_too():
    def with_worker():
        state = fresh()
        state.worker = threading.Thread(target=lambda: (state.a.acquire(), add(state)))
        state.a.acquire()
        state.worker.start()
        return state

    def wake_and_add(state):
        state.a.release()
        add(state)
        state.worker.join()

    failure = explore(wake_and_add, int, setup=with_worker, check=counted(2), schedules=100).failure
    assert "started by setup" in str(failure)


def test_a_pool_that_is_older_than_the_run_works_but_is_not_exhaustive():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def thread(state):
            pool.submit(add, state).result()

        found = explore(thread, thread, setup=fresh, check=counted(2), schedules=20)
    assert (found.failure, found.exhaustive) == (None, False)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_exception_in_a_started_thread_is_a_failure():
    def parent():
        child = threading.Thread(target=lambda: 1 / 0)
        child.start()
        child.join()

    assert isinstance(explore(parent, int).failure.error, ZeroDivisionError)


def test_an_error_is_reported_rather_than_the_wait_that_it_causes():
    failure = explore(lambda done: done.wait(), lambda done: 1 / 0, setup=threading.Event).failure
    assert isinstance(failure.error, ZeroDivisionError)


def spin(state):
    while not state.flag: pass  # fmt: skip # noqa: E701


def poll(state):
    while not state.flag:
        time.sleep(0.001)


@pytest.mark.parametrize("waiter", [spin, poll])
def test_a_busy_wait_lets_the_other_thread_run(waiter):
    assert explore(waiter, raise_flag, setup=fresh, schedules=10).failure is None


def test_a_thread_that_never_ends_is_reported_and_stopped():
    spinners = []
    failure = explore(
        lambda state: (spinners.append(threading.current_thread()), spin(state)), add, setup=fresh, timeout=0.3
    ).failure
    assert (failure.kind, str(failure.error)) == ("hang", "thread 1 did not end within 0.3 s")
    assert "in spin" in str(failure)
    spinners[0].join(10)
    assert not spinners[0].is_alive()


def test_a_thread_stuck_in_c_is_reported():
    late = threading.Event()
    failure = explore(lambda: late.wait(100), int, timeout=0.3).failure
    late.set()
    assert failure.kind == "hang"
    assert "late.wait(100)" in str(failure)


def test_it_works_by_timing_where_there_is_no_proc(monkeypatch, tmp_path):
    monkeypatch.setattr(sleepers, "TASKS", str(tmp_path))
    assert explore(add, add, setup=fresh, check=counted(2)).failure
    found = explore(add_under_lock, add_under_lock, setup=fresh, check=counted(2), schedules=12)
    assert (found.failure, found.exhaustive) == (None, False)


def test_a_variable_that_a_race_leaks_is_put_back():
    def swap():
        saved = os.environ.get("FTSAFE_TEST_LEAK")
        os.environ["FTSAFE_TEST_LEAK"] = "1"
        if saved is None:
            os.environ.pop("FTSAFE_TEST_LEAK", None)
        else:
            os.environ["FTSAFE_TEST_LEAK"] = saved

    assert explore(swap, swap, check=lambda: "FTSAFE_TEST_LEAK" not in os.environ, schedules=2000).failure
    assert "FTSAFE_TEST_LEAK" not in os.environ


def test_state_that_setup_does_not_reset_is_pointed_out():
    state = fresh()
    failure = explore(partial(add, state), partial(add, state), check=lambda: state.count == 2).failure
    assert "`setup` must reset" in str(failure)


def test_a_token_replays_in_another_process(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import functools, sys\nfrom ftsafe.stress import explore\n"
        "@functools.cache\ndef one():\n    return 1\n"
        "def add(box):\n    box[0] += one()\n"
        "found = explore(add, add, setup=lambda: [0], check=lambda box: box == [2], replay=eval(sys.argv[1]))\n"
        "print(found.failure.token)"
    )
    token = run_python(program, "None").stdout
    assert token.startswith("ft1-")
    assert run_python(program, repr(f" {token.upper()} ")).stdout == token


def test_a_stale_token_is_refused():
    token = explore(add, add, setup=fresh, check=counted(2)).failure.token
    with pytest.raises(TokenError, match="made for other threads"):
        explore(add_under_lock, add_under_lock, setup=fresh, replay=token)

    def edited(state):
        state.count = 1

    edited.__name__ = "add"
    with pytest.raises(TokenError, match="stale: thread 1 never came"):
        explore(edited, edited, setup=fresh, replay=token)


numbers = st.integers(0, 2**32)
some_tokens = st.builds(
    tokens.Token,
    numbers,
    numbers,
    st.builds(Schedule, numbers, st.lists(st.builds(Switch, *[numbers] * 4), max_size=4).map(tuple)),
)


@given(some_tokens, st.integers(0, 1000), st.sampled_from(["", "a", "7", "!", "é", "aa"]))
def test_tokens_survive_a_round_trip_and_no_damage_passes(token, position, replacement):
    text = tokens.encode(token)
    assert tokens.decode(text) == token
    position %= len(text)
    if (damaged := text[:position] + replacement + text[position + 1 :]) != text:
        with pytest.raises(TokenError):
            tokens.decode(damaged)


@pytest.mark.parametrize(
    ("threads", "options", "message"),
    [
        ([int], {}, "two or more threads"),
        ([[int, int]], {}, r"explore\(\*threads\)"),
        ([int, None], {}, "thread 2 must be callable"),
        ([add, add], {}, r"thread 1 needs arguments \(state\)"),
        ([int, lambda: (yield)], {}, "would run nothing"),
        ([int, int], {"seconds": 0}, "seconds must be a positive number"),
        ([int, int], {"replay": ""}, "not a replay token"),
        ([int, int], {"replay": "ft2-aaaa"}, "has format 2"),
        ([int, int], {"setup": lambda: explore(int, int)}, "setup or check of another"),
    ],
)
def test_bad_input_names_the_cause(threads, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        explore(*threads, **options)
    [tool] = [tool for tool in range(6) if sys.monitoring.get_tool(tool) == "ftsafe"]
    assert not sys.monitoring.get_events(tool) & sys.monitoring.events.LINE


def test_an_old_python_gets_a_clear_message(monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(RuntimeError, match=r"Python 3\.12 or later"):
        patched.setattr(sys, "version_info", (3, 11, 9))
        explore(int, int)
