"""The lock manager: an uncontended entry, and a hand-over with few and with many waiters."""

import threading
import time
from statistics import median

from harness import estimate, median_ratio, report

from ftsafe._sync.lock import EXCLUSIVE, SHARED, Claim, Lock

ENTRIES, ROUNDS = 100_000, 15


def bare():
    lock, began = threading.Lock(), time.perf_counter()
    for _ in range(ENTRIES):
        with lock:
            pass
    return time.perf_counter() - began


def shared():
    lock, began = Lock("a lock"), time.perf_counter()
    for _ in range(ENTRIES):
        claim = Claim(lock, SHARED, "a reader")
        claim.acquire()
        claim.release()
    return time.perf_counter() - began


def hand_over(waiters):
    """Seconds for each hand-over along a full queue. Threads stay until the end, so that their exits do not count."""
    lock, times, done = Lock("a lock"), [], threading.Event()

    def wait():
        with lock.hold(EXCLUSIVE, "a waiter"):
            times.append(time.perf_counter())
        done.wait()

    threads = [threading.Thread(target=wait) for _ in range(waiters)]
    holder = Claim(lock, EXCLUSIVE, "the holder")
    lock.holders[holder] = lock.writers[holder] = 0.0  # in no context, which a new thread could inherit
    holder.never_stalls = True
    for thread in threads:
        thread.start()
    while sum(claim.wait.blocker is not None for claim in lock.queue.copy()) < waiters:
        time.sleep(0.01)
    holder.release()
    while len(times) < waiters:
        time.sleep(0.01)
    done.set()
    for thread in threads:
        thread.join()
    return (times[-1] - times[0]) / (waiters - 1)


if __name__ == "__main__":
    report("a shared entry and exit, over a bare `with lock`", f"{median_ratio(shared, bare, ROUNDS):.1f}x")
    rounds = [(median(hand_over(10) for _ in range(5)), hand_over(1000)) for _ in range(ROUNDS)]
    report("a hand-over among 10 waiters", f"{estimate(few * 1e6 for few, _ in rounds):.0f} us")
    report("a hand-over among 1,000, over that", f"{estimate(many / few for few, many in rounds):.1f}x", "<= 3x")
