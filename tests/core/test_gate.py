import os
import signal
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftsafe._sync.gate import Gate, UpgradeError
from support import LIMIT, elsewhere, spawn, wait_until

pytestmark = pytest.mark.every_stack


def queue_up(gate, acquire, holder):
    """Start `acquire` for `holder`, and return its future once it is in or queued."""
    before = gate.waiting
    future = spawn(acquire, holder=holder)
    wait_until(lambda: future.done() or gate.waiting > before)
    return future


def test_a_waiting_writer_stops_new_readers_but_not_nested_ones():
    gate = Gate()
    gate.acquire_shared()
    writer = queue_up(gate, gate.acquire_exclusive, "writer")
    assert not elsewhere(gate.acquire_shared, 0)
    assert gate.acquire_shared(0)
    gate.release_shared()
    assert not writer.done()
    gate.release_shared()
    assert writer.result(LIMIT)


def test_readers_that_queued_go_before_the_next_writer():
    gate = Gate()
    gate.acquire_exclusive()
    writer = queue_up(gate, gate.acquire_exclusive, "writer")
    reader = queue_up(gate, gate.acquire_shared, "reader")
    gate.release_exclusive()
    assert reader.result(LIMIT)
    assert not writer.done()
    gate.release_shared("reader")
    assert writer.result(LIMIT)


def test_a_writer_that_gives_up_lets_the_readers_behind_it_in():
    gate = Gate()
    gate.acquire_shared()
    writer = spawn(gate.acquire_exclusive, 0.3)
    wait_until(lambda: gate.waiting or writer.done())
    assert elsewhere(gate.acquire_shared)
    assert writer.result(LIMIT) is False


def test_the_owner_reenters_either_way_and_a_reader_cannot_upgrade():
    gate = Gate()
    with gate.exclusive(), gate.shared(), gate.exclusive():
        assert not elsewhere(gate.acquire_shared, 0)
    with gate.shared(), pytest.raises(UpgradeError):
        gate.acquire_exclusive()
    assert elsewhere(gate.acquire_exclusive, 0)
    with pytest.raises(TimeoutError, match="kept the model"), gate.exclusive(0, "the model"):
        pass


def test_an_interrupted_wait_leaves_no_trace():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach the main thread only")
    gate = Gate()
    gate.acquire_shared(holder="reader")

    def interrupt():
        wait_until(lambda: gate.waiting)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        spawn(interrupt)
        with pytest.raises(KeyboardInterrupt):
            gate.acquire_exclusive(5)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert gate.waiting == 0
    assert gate.acquire_shared(0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_only_its_own_holds():
    own, foreign = Gate(), Gate()
    elsewhere(foreign.acquire_exclusive, holder="another thread")
    with own.exclusive():
        if not (pid := os.fork()):
            os._exit(0 if foreign.acquire_exclusive(0) and own.holds_exclusive() else 1)
    assert os.waitpid(pid, 0)[1] == 0


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from(["shared", "exclusive", "leave"])), max_size=25))
def test_any_order_of_entries_and_exits_excludes_and_then_drains(steps):
    gate, held, pending = Gate(), {name: [] for name in "abcd"}, {}

    def settle():
        wait_until(lambda: sum(not future.done() for future, _ in pending.values()) == gate.waiting)
        for name in [name for name, (future, _) in pending.items() if future.done()]:
            held[name].append(pending.pop(name)[1])
        inside = [modes for modes in held.values() if modes]
        assert len(inside) == 1 or not any("exclusive" in modes for modes in inside)
        assert inside or not pending, "someone waits at an open gate"

    def leave(name):
        getattr(gate, f"release_{held[name].pop()}")(name)

    for name, step in steps:
        if name in pending or (step == "leave" and not held[name]):
            continue
        if step == "leave":
            leave(name)
        elif step == "exclusive" and set(held[name]) == {"shared"}:
            with pytest.raises(UpgradeError):
                gate.acquire_exclusive(holder=name)
        else:
            pending[name] = queue_up(gate, getattr(gate, f"acquire_{step}"), name), step
        settle()
    while name := next((name for name in held if held[name]), None):
        leave(name)
        settle()
    assert gate.acquire_exclusive(0)
