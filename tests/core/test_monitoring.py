"""Several parts of ftsafe listen through one `sys.monitoring` tool id."""

import sys
from contextlib import closing

import pytest

from ftsafe._process.monitoring import DISABLE, Monitor, frame_of

pytestmark = [pytest.mark.every_stack, pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")]


def watched(value):
    return value


def unwatched():
    pass


def test_each_monitor_gets_only_what_it_asked_for_and_finds_the_frame():
    values, others = [], []
    with (
        closing(Monitor(PY_START=lambda code, _: values.append(frame_of(code).f_locals["value"]))) as first,
        closing(Monitor(PY_START=lambda code, _: others.append(code.co_name))) as second,
    ):
        first.watch(watched.__code__, "PY_START")
        second.watch(unwatched.__code__, "PY_START")
        watched(1), unwatched()
        assert list(map(sys.monitoring.get_tool, range(6))).count("ftsafe") == 1
    watched(2), unwatched()
    assert (values, others) == ([1], ["unwatched"])


def test_a_location_that_one_monitor_switched_off_still_reaches_another():
    once, always = [], []
    with (
        closing(Monitor(PY_START=lambda *_: (once.append(1), DISABLE)[1])) as first,
        closing(Monitor(PY_START=lambda *_: always.append(1))) as second,
    ):
        first.watch(watched.__code__, "PY_START")
        watched(1), watched(2)
        assert once == [1]
        second.watch(watched.__code__, "PY_START")
        watched(3), watched(4)
    assert always == [1, 1]
