"""`ftsafe.stats()`, the log, the Prometheus collector and the dump on a signal."""

import json
import logging
import os
import threading
import time

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import ftsafe
from ftsafe._overrides.propagation import HeldBlock
from ftsafe._sync.lock import EXCLUSIVE, SHARED, Lock
from support import LIMIT, run_program, run_python, spawn, wait_until

pytestmark = pytest.mark.every_stack


@pytest.fixture
def lock(request):
    return Lock(f'the "thing"\n%s of {request.node.name}')


def figures(lock):
    return json.loads(json.dumps(ftsafe.stats()))["locks"][lock.name]


def enter(lock, mode=SHARED, what="a reader", timeout=None):
    with lock.hold(mode, what, timeout):
        pass


def test_no_entry_is_lost_among_threads_or_with_its_lock(lock):
    def work():
        for _ in range(3000):
            enter(lock)
        enter(Lock(lock.name))

    threads = [spawn(work) for _ in range(4)]
    seen = []
    while not all(thread.done() for thread in threads):
        seen.append(figures(lock)["entries"])
    assert seen == sorted(seen)
    assert (figures(lock)["entries"], figures(lock)["waits"]) == (4 * 3001, 0)


def test_a_wait_is_seen_while_it_lasts_and_counted_and_logged_after(lock, caplog):
    caplog.set_level(logging.DEBUG, "ftsafe")
    began = time.monotonic()
    with lock.hold(EXCLUSIVE, "a swap"):
        waiter = spawn(enter, lock)
        wait_until(lambda: lock.queue and lock.queue[0].wait.blocker)
        now = figures(lock)
    waiter.result(LIMIT)
    [holding], [waiting], after = now["holders"], now["waiters"], figures(lock)
    assert (holding["what"], holding["thread"], waiting["what"]) == ("a swap", "MainThread", "a reader")
    assert (after["entries"], after["waits"], after["holders"], after["waiters"]) == (2, 1, [], [])
    assert 0 < waiting["seconds"] <= after["seconds_waited"] <= time.monotonic() - began
    assert 0 < holding["seconds"] <= after["seconds_held"] <= time.monotonic() - began
    [record] = caplog.records
    assert record.ftsafe_event == "wait" and record.getMessage().endswith(f"s for {lock.name}".replace("\n", "\\n"))


def test_timeouts_and_stalls_are_counted_and_logged(lock, caplog, monkeypatch):
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", "0.2")
    monkeypatch.setenv("FTSAFE_ON_STALL", "warn")
    with HeldBlock(lock, EXCLUSIVE, "a block"):
        assert isinstance(spawn(enter, lock, timeout=0.01).exception(LIMIT), TimeoutError)
        done = threading.Event()
        with pytest.warns(ftsafe.FtsafeWarning, match="goes on"):
            spawn(lambda: (enter(lock), done.set()))
            assert done.wait(LIMIT)
    assert [figures(lock)[name] for name in ("waits", "timeouts", "stalls", "deadlocks")] == [2, 1, 1, 0]
    assert [(record.ftsafe_event, record.levelname) for record in caplog.records] == [
        ("timeout", "WARNING"),
        ("stall", "WARNING"),
    ]


@pytest.mark.parametrize("line_break", ["\n", "\r", "\x85", "\u2028"])
def test_a_name_with_a_line_break_stays_on_one_line(lock, caplog, line_break):
    def give_up():
        with pytest.raises(TimeoutError), lock.hold(EXCLUSIVE, f"modèle{line_break}ERROR forged", 0.01):
            pass

    with lock.hold(EXCLUSIVE, "the holder"):
        spawn(give_up).result(LIMIT)
    [line] = caplog.records[0].getMessage().splitlines()
    assert f"modèle{repr(line_break)[1:-1]}ERROR forged" in line


def test_a_log_handler_may_use_the_lock_that_it_hears_about(lock, caplog):
    class Handler(logging.Handler):
        def emit(self, record):
            enter(lock, EXCLUSIVE, "the handler")

    caplog.set_level(logging.DEBUG, "ftsafe")
    logging.getLogger("ftsafe").addHandler(handler := Handler())
    try:
        with lock.hold(EXCLUSIVE, "a swap"):
            waiter = spawn(enter, lock)
            wait_until(lambda: lock.queue and lock.queue[0].wait.blocker)
        waiter.result(LIMIT)
    finally:
        logging.getLogger("ftsafe").removeHandler(handler)
    assert figures(lock)["entries"] == 3 and [record.ftsafe_event for record in caplog.records] == ["wait"]


def test_a_program_that_does_not_log_is_warned_once_and_a_forked_child_counts_from_nothing():
    done = run_python(
        "-c",
        "import logging, os, ftsafe; from ftsafe._errors import warn; from ftsafe._sync.lock import *\n"
        "Lock('it').acquire(SHARED, 'a reader').release(); warn('look ' + 'out')\n"
        "os.fork() and os.wait(); print(ftsafe.stats()['locks']['it']['entries'])",
    )
    assert (done.stdout.split(), done.stderr.count("look out")) == (["0", "1"], 1)


def test_prometheus_gets_the_same_figures_with_names_as_text(lock):
    (registry := CollectorRegistry()).register(ftsafe.PrometheusCollector())
    enter(lock)
    with lock.hold(EXCLUSIVE, "a swap"):
        families = text_string_to_metric_families(generate_latest(registry).decode())
    got = {
        each.name: each.value for family in families for each in family.samples if each.labels == {"lock": lock.name}
    }
    assert got["ftsafe_lock_held_seconds_total"] > 0
    assert [got[f"ftsafe_lock_{name}"] for name in ("entries_total", "waits_total", "holders", "waiters")] == [
        1,
        0,
        1,
        0,
    ]


def test_a_models_turns_are_counted_and_each_reason_is_logged_once(caplog):
    class Counting:
        calls = 0

        def count(self):
            self.calls += 1

        def read(self):
            return self.calls

    caplog.set_level(logging.INFO, "ftsafe")
    (registry := CollectorRegistry()).register(ftsafe.PrometheusCollector())
    counting = ftsafe.share(Counting())
    for _ in range(3):
        counting.read()
        counting.count()
    [record] = [each for each in json.loads(json.dumps(ftsafe.stats()))["models"] if each["model"] == "Counting"]
    assert record["turns"] == [{"call": "count()", "count": 3, "reasons": ["Counting stores calls in count()"]}]
    assert registry.get_sample_value("ftsafe_model_turns_total", {"model": "Counting", "call": "count()"}) == 3
    assert [(each.ftsafe_event, each.getMessage()) for each in caplog.records] == [
        ("turns", "Counting.count() takes turns: Counting stores calls in count()")
    ]


STUCK = """
import os, signal, threading, time
signal.signal(signal.SIGUSR2, lambda *_: released.set())
import ftsafe.auto
from ftsafe._sync.lock import EXCLUSIVE, Lock
lock, inside, released = Lock("the model"), threading.Event(), threading.Event()
def keeps_it():
    with lock.hold(EXCLUSIVE, "the swap"):
        inside.set()
        released.wait()
def operator():
    while not (lock.queue and lock.queue[0].wait.blocker):
        time.sleep(0.01)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)
def wants_it():
    with lock.hold(EXCLUSIVE, "the call"):
        print("got in")
threading.Thread(target=keeps_it, name="swapper").start()
inside.wait()
threading.Thread(target=operator).start()
wants_it()
"""


@pytest.mark.parametrize("typed", ["usr2", " SIGUSR2 ", "12"])
def test_a_signal_prints_the_graph_and_the_programs_own_handler_still_runs(typed):
    done = run_python("-c", STUCK, env={"FTSAFE_DUMP_SIGNAL": typed})
    assert (done.returncode, done.stdout) == (0, "got in\n"), done.stderr
    assert "1 waiting, 1 holding" in done.stderr
    assert "s for the model, held by the swap on thread 'swapper'" in done.stderr
    assert "in wants_it" in done.stderr and "in keeps_it" in done.stderr


@pytest.mark.parametrize("typed", ["kill", "USR3", "0"])
def test_a_signal_that_cannot_serve_is_named(typed):
    done = run_python("-c", "import ftsafe.auto", env={"FTSAFE_DUMP_SIGNAL": typed})
    assert (
        f"ValueError: FTSAFE_DUMP_SIGNAL is a signal that is free for this, such as USR1, not {typed!r}" in done.stderr
    )


def test_no_signal_is_taken_unless_asked():
    assert "FTSAFE_DUMP_SIGNAL" not in os.environ
    run_program("""
        import signal
        before = [signal.getsignal(each) for each in signal.Signals]
        import ftsafe.auto
        assert before == [signal.getsignal(each) for each in signal.Signals]
    """)
