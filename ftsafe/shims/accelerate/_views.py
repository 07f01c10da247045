"""Which dicts accelerate's three state classes share, for the calling request.

An instance of such a class takes the class's `_shared_state` as its `__dict__`. While some request needs other dicts
than the process's, a descriptor sits in that attribute. This does not import accelerate, which may be absent.
"""

import sys
from collections.abc import Callable
from typing import Any

from ftsafe._process.fork import patching
from ftsafe._sync.request import WhileInUse, lookup

PARTIAL, ACCELERATOR, GRADIENT = KINDS = ("PartialState", "AcceleratorState", "GradientState")
VIEW = "accelerate's state"
# transformers' TrainingArguments hands these to the Accelerator that it is about to make.
VARIABLES = ("ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_DYNAMO_MODE")
State = dict[str, Any]


class View:
    """A dict for each kind: the process's, those of an `accelerator_scope`, or those of one call inside a `home`."""

    def __init__(self, dicts: dict[str, Any], home: "View | None" = None) -> None:
        self.dicts = dicts
        self._home = home
        self.last_built: Any = None
        """The use of the latest AcceleratorState that was built here, whose dict may no longer be in `dicts`."""
        self.reset_by: object = None
        """The thread that made the latest reset."""

    @property
    def home(self) -> "View":
        return self._home or self


_process = View({})


def current_view() -> View:
    view: View = lookup(VIEW, _process)
    return view


def state_class(kind: str) -> Any:
    return getattr(sys.modules["accelerate.state"], kind)


def visible(kind: str) -> State:
    shared: State = state_class(kind)._shared_state
    return shared


class _Slot:
    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __get__(self, instance: object, owner: type) -> Any:
        shared = lookup(VIEW, _process).dicts[self.kind]
        return shared if isinstance(shared, dict) else shared.__get__(instance, owner)  # with XLA, one for each thread


class _Slots(WhileInUse):
    def use(self) -> Callable[[], None]:
        release = super().use()
        self.renew()
        return release

    def renew(self) -> None:
        """Some programs reset accelerate by assigning to `_shared_state`, which throws the descriptor out."""
        with self.lock:
            if self._users:
                self.put_in_place()

    def put_in_place(self) -> None:
        for kind in KINDS:
            if not isinstance(held := vars(state_class(kind))["_shared_state"], _Slot):
                _process.dicts[kind] = held
                with patching:
                    state_class(kind)._shared_state = _Slot(kind)

    def take_away(self) -> None:
        for kind in KINDS:
            if isinstance(vars(state_class(kind))["_shared_state"], _Slot):
                with patching:
                    state_class(kind)._shared_state = _process.dicts[kind]


slots = _Slots()
