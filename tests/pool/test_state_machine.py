"""The pool against a model of it: tasks start in order, and each runs until the test lets it end."""

import threading
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import ftsafe
from support import LIMIT, spawn, wait_until

pytestmark = pytest.mark.every_stack
BUDGET = 100


@dataclass(eq=False)
class Job:
    nbytes: int
    raises: bool
    state: str = "waiting for room"
    runs: int = 0
    may_end: threading.Event = field(default_factory=threading.Event)
    submitting: object = None

    def __call__(self):
        self.runs += 1
        self.may_end.wait(LIMIT)
        if self.raises:
            raise LookupError(self)
        return self

    @property
    def future(self):
        return self.submitting.result(LIMIT)


class PoolMachine(RuleBasedStateMachine):
    @initialize(workers=st.integers(1, 3))
    def start(self, workers):
        self.pool = ftsafe.DevicePool({"cpu": workers}, max_bytes=BUDGET)
        self.workers, self.jobs, self.queue, self.is_shut = workers, [], [], False

    def those(self, *states):
        return [job for job in self.jobs if job.state in states]

    def in_flight(self):
        return sum(job.nbytes for job in self.those("queued", "running"))

    def settle(self):
        is_blocked = False
        for job in self.those("waiting for room"):
            fits = not self.in_flight() or self.in_flight() + job.nbytes <= BUDGET
            if not job.nbytes or (fits and not is_blocked):
                job.state = "queued"
                self.queue.append(job)
            else:
                is_blocked = True
        self.queue = [job for job in self.queue if job.state == "queued"]
        for job in self.queue[: self.workers - len(self.those("running"))]:
            job.state = "running"

    @rule(nbytes=st.sampled_from([0, 10, 40, 60, 150]), raises=st.booleans())
    def submit(self, nbytes, raises):
        job = Job(nbytes, raises)
        job.submitting = spawn(self.pool.on("cpu", nbytes=nbytes).submit, job)
        if self.is_shut:
            assert "after shutdown" in str(job.submitting.exception(LIMIT))
        else:
            self.jobs.append(job)

    @precondition(lambda self: self.those("running"))
    @rule(data=st.data())
    def end(self, data):
        job = data.draw(st.sampled_from(self.those("running")))
        job.state = "failed" if job.raises else "done"
        job.may_end.set()
        assert (job.future.exception(LIMIT).args[0] if job.raises else job.future.result(LIMIT)) is job

    @precondition(lambda self: self.those("queued", "running", "done", "cancelled"))
    @rule(data=st.data())
    def cancel(self, data):
        job = data.draw(st.sampled_from(self.those("queued", "running", "done", "cancelled")))
        job.state = "cancelled" if job.state == "queued" else job.state
        assert job.future.cancel() == (job.state == "cancelled")

    @rule()
    def wait(self):
        if self.those("running"):
            with pytest.raises(TimeoutError):
                self.pool.wait(timeout=0)
        else:
            self.pool.wait(timeout=LIMIT)

    @precondition(lambda self: len(self.jobs) > 4)
    @rule(cancel_futures=st.booleans())
    def shutdown(self, cancel_futures):
        self.pool.shutdown(wait=False, cancel_futures=cancel_futures)
        self.is_shut = True
        for job in self.those("queued", "waiting for room") if cancel_futures else ():
            job.state = "cancelled"

    @invariant()
    def pool_agrees_with_the_model(self):
        self.settle()
        counts = [len(self.those(state)) for state in ("running", "done", "failed", "cancelled")]
        expected = (self.workers, len(self.jobs), *counts, self.in_flight(), 0)
        runs = [int(job.state in ("running", "done", "failed")) for job in self.jobs]
        wait_until(lambda: self.pool.stats()["cpu"] == expected and [job.runs for job in self.jobs] == runs)
        for job in self.jobs:
            if job.state == "waiting for room":
                assert not job.submitting.done()
            else:
                assert job.future.running() == (job.state == "running")
                assert job.future.cancelled() == (job.state == "cancelled")

    def teardown(self):
        for job in getattr(self, "jobs", ()):
            job.may_end.set()
        if hasattr(self, "pool"):
            self.pool.shutdown()
            assert all(job.future.done() and job.runs == (job.state != "cancelled") for job in self.jobs)
            assert self.pool.stats()["cpu"].bytes_in_flight == 0


TestPoolMachine = PoolMachine.TestCase
TestPoolMachine.settings = settings(max_examples=40, stateful_step_count=40)
