"""One gate per device, and entering several of them without deadlock.

A `device_lock` holds its device's gate exclusively and opens an inner gate, which its owner and the work that
it carries use instead. So they may copy, and still exclude each other where they must.

Several gates are entered all or nothing: whoever cannot get the next one soon gives the others back. Nobody
waits for long while holding a gate, except the owner of a `device_lock`.
"""

import sys
import time
from collections.abc import Sequence

import torch

from ftsafe._sync.gate import Gate
from ftsafe._sync.request import lookup

_GRACE = 0.25
"""Seconds to wait for one more gate while holding others: longer than a copy, far shorter than a block."""


class Door:
    def __init__(self, device: torch.device | None) -> None:
        self.device = device
        self.gate = Gate()
        self.inner_gate: Gate | None = None

    def gate_for_this_thread(self) -> Gate:
        inner = self.inner_gate
        if inner is None:
            return self.gate
        gate: Gate = lookup(self, inner if _is_backend_thread() else self.gate)
        return gate


class Entry:
    """The gates that one caller has entered."""

    def __init__(self, is_exclusive: bool) -> None:
        self._is_exclusive = is_exclusive
        self._held: list[tuple[Gate, bool]] = []

    def enter(self, doors: Sequence[Door], timeout: float) -> bool:
        """Enter every door, or none. Return False if `timeout` seconds pass first."""
        deadline, order = time.monotonic() + timeout, list(doors)
        try:
            while blocked := self._first_blocked(order, deadline):
                self.leave()
                if time.monotonic() >= deadline:
                    return False
                order.remove(blocked)
                order.insert(0, blocked)
        except BaseException:
            self.leave()
            raise
        return True

    def leave(self) -> None:
        while self._held:
            gate, is_exclusive = self._held.pop()
            (gate.release_exclusive if is_exclusive else gate.release_shared)()

    def _first_blocked(self, doors: list[Door], deadline: float) -> Door | None:
        for door in doors:
            remaining = deadline - time.monotonic()
            # A backend's thread looks again soon: the lock that it queued behind may be about to admit it.
            patience = min(remaining, _GRACE) if self._held or _is_backend_thread() else remaining
            gate = door.gate_for_this_thread()
            is_exclusive = self._is_exclusive and not gate.holds_shared()  # no upgrade in place
            if not (gate.acquire_exclusive if is_exclusive else gate.acquire_shared)(patience):
                return door
            self._held.append((gate, is_exclusive))
            if gate is not door.gate_for_this_thread():  # its device_lock ended meanwhile
                return door
        return None


def _is_backend_thread() -> bool:
    """Say whether C++ started this thread for a collective, as gloo does. A lock's owner may be waiting for it."""
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name == "gated_copy" and torch._C._current_graph_task_id() == -1
