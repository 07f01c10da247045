"""A burst of threads leaves an analysis to the first of them, but never depends on it."""

import threading
import time
from weakref import ref

import pytest
from torch import nn

from ftsafe._models import access_sets, barriers
from ftsafe._sync import head_starts
from support import LIMIT, elsewhere, spawn, wait_until

pytestmark = pytest.mark.every_stack


def plan():
    kind = type("Fresh", (nn.Identity,), {})
    return access_sets, "reach_by_class", lambda: access_sets._plan(ref(kind), "forward", frozenset({ref(kind)}))


def sites():
    code = eval("lambda self: self.items.append(1)").__code__
    return barriers, "sites_in", lambda: barriers._read(code, "program")


@pytest.mark.parametrize("case", [plan, sites])
def test_a_burst_analyses_once(monkeypatch, case):
    module, name, ask = case()
    analyse, analysts, waiters = getattr(module, name), [], set()

    def slow_analysis(*args):
        analysts.append(threading.get_ident())
        wait_until(lambda: len(waiters) + len(analysts) >= 4)
        return analyse(*args)

    monkeypatch.setattr(module, name, slow_analysis)
    monkeypatch.setattr(head_starts, "LONGEST", LIMIT)
    monkeypatch.setattr(head_starts, "sleep", lambda seconds: (waiters.add(threading.get_ident()), time.sleep(seconds)))
    first, *others = [each.result(LIMIT) for each in [spawn(ask) for _ in range(4)]]
    assert len(analysts) == 1
    assert all(other is first for other in others)


def test_the_first_may_wait_for_another(monkeypatch):
    monkeypatch.setattr(head_starts, "LONGEST", 0.02)
    assert head_starts.after_the_first("key", lambda: elsewhere(head_starts.after_the_first, "key", lambda: 5)) == 5


def test_neither_its_own_thread_nor_the_next_waits_for_one_that_fails(monkeypatch):
    monkeypatch.setattr(head_starts, "sleep", lambda seconds: pytest.fail("waited"))
    with pytest.raises(ZeroDivisionError):
        head_starts.after_the_first("key", lambda: head_starts.after_the_first("key", lambda: 1 / 0))
    assert elsewhere(head_starts.after_the_first, "key", lambda: 5) == 5
