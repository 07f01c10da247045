"""The record that reports a shim's state."""

from typing import Literal, NamedTuple

State = Literal["active", "waiting", "not needed", "unknown", "failed", "off"]


class ShimStatus(NamedTuple):
    name: str
    state: State
    reason: str
    """Why the shim is not active, or what an active one could not do. Empty when all is well."""
    hazard: str
    report: str
