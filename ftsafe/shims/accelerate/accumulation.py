"""All Accelerators share one precision and one gradient accumulation, so two that train at once get each other's.

A request that makes an Accelerator or TrainingArguments while another that has is still open gets a state of its own,
which begins as the process's was before any of them. An `isolated` block gets a fresh one.
"""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ftsafe._overrides.environment import own_environment
from ftsafe._patching.patch import Function, Patch
from ftsafe._settings.callers import Spelling
from ftsafe._settings.flows import Flow, flows_here, follow_flows
from ftsafe._settings.resources import Private, Resource
from ftsafe._sync.lock import EXCLUSIVE
from ftsafe._sync.request import Block, block_with
from ftsafe.shims.accelerate._owners import at_rest, building
from ftsafe.shims.accelerate._views import GRADIENT, KINDS, VARIABLES, VIEW, State, View, slots, visible


class _Snapshot(NamedTuple):
    dicts: dict[str, State]
    variables: dict[str, str | None]


class _OwnState(Private):
    def __init__(self, before: _Snapshot | None) -> None:
        dicts = {kind: before.dicts[kind].copy() if before else {} for kind in KINDS}
        self._view, self._before = View(dicts | {GRADIENT: dicts[GRADIENT] and at_rest(dicts[GRADIENT])}), before

    def put_in_place(self, flow: Flow) -> None:
        flow.values[VIEW] = self._view
        slots.use_for(flow)
        if self._before:  # a block has all of the environment
            own_environment(flow, self._before.variables)


class _AcceleratesState(Resource):
    _before: _Snapshot | None = None

    def make_private(self) -> Private:
        return _OwnState(None if any(flow.keeps(self.spelling.name) for flow in flows_here()) else self._before)

    def watch(self) -> Callable[[], bool]:
        return lambda: True  # an Accelerator is made to be used by its own objects, and never for the others

    def is_given_by(self, block: Block) -> bool:
        return VIEW in block.values

    def building(self, stock: Function) -> Function:
        def build(*args: Any, **kwargs: Any) -> Any:
            with building.hold(EXCLUSIVE, "setting accelerate up"):
                if not self.is_held() and block_with(VIEW) is None:
                    dicts = {kind: dict(visible(kind)) for kind in KINDS}
                    self._before = _Snapshot(dicts, {name: os.environ.get(name) for name in VARIABLES})
                self.set(bool, may_be_for_everyone=False)
            return stock(*args, **kwargs)

        return build


STATE = _AcceleratesState(Spelling("accelerate's state", set()))


def apply(module: ModuleType, patch: Patch) -> None:
    follow_flows(patch)
    if module.__name__ == "accelerate.accelerator":
        patch.wrap(module.Accelerator, "__init__", STATE.building)
    elif "accelerate.state" in sys.modules:
        patch.wrap(module.TrainingArguments, "__post_init__", STATE.building)
