"""From `sys.monitoring` to handlers.

Each code object is shown to the planners as it first starts. Most get no plan, and cost nothing from then on. Python
sends no events while a handler runs. No exception of a handler's reaches the program.
"""

from collections.abc import Callable
from types import CodeType, FrameType
from typing import TypeVar

from ftsafe._patching.side_table import SideTable
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._process.monitoring import DISABLE, Monitor, frame_of, restart
from ftsafe.diagnose.detector.origins import PROGRAM, Origin, module_of, origin_of

Handler = Callable[..., object]
"""Gets the frame. One for a site or a call returns False if that place will never be of interest."""
AnyHandler = TypeVar("AnyHandler", bound=Handler)


class Plan:
    period = object()
    """Replaced each time that watching starts."""

    def __init__(self) -> None:
        self.watched_in: object = None
        self.starts: list[Handler] = []
        self.returns: list[Handler] = []
        """These also get the result."""
        self.calls: list[Handler] = []
        """These also get what is being called, and its first argument."""
        self.sites: dict[int, Handler] = {}
        self.is_entry = False
        """The code is a way into a model or its kin, as `forward` is."""


Planner = Callable[[FrameType, Origin, Plan], None]

plans = SideTable(Plan)
on_error: list[Callable[[Exception], object]] = []
_planners: list[Planner] = []
_named: dict[tuple[str, str], Plan] = {}
_added: SideTable[dict[object, Handler]] = SideTable(dict)


def planner(function: Planner) -> Planner:
    _planners.append(function)
    return function


def at_start(module: str, *functions: str) -> Callable[[AnyHandler], AnyHandler]:
    return _register(module, functions, lambda plan: plan.starts)


def at_return(module: str, *functions: str) -> Callable[[AnyHandler], AnyHandler]:
    return _register(module, functions, lambda plan: plan.returns)


def _register(
    module: str, functions: tuple[str, ...], among: Callable[[Plan], list[Handler]]
) -> Callable[[AnyHandler], AnyHandler]:
    def register(handler: AnyHandler) -> AnyHandler:
        for function in functions:
            among(_named.setdefault((module, function), Plan())).append(handler)
        return handler

    return register


def add_start(code: CodeType, key: object, handler: Handler) -> None:
    """Watch the starts of code that may have been passed over already. A `key` counts once."""
    if (added := _added[code]).setdefault(key, handler) is handler:
        if (plan := plans.get(code)) is not None:
            plan.starts = [*plan.starts, added[key]]
        restart()


def _plan(code: CodeType, frame: FrameType) -> Plan | None:
    plan, origin = Plan(), origin_of(frame)
    if code.co_filename != "<ftsafe route>" and (named := _named.get((module_of(frame), code.co_qualname))):
        plan.starts += named.starts
        plan.returns += named.returns
    plan.starts += (_added.get(code) or {}).values()
    if origin in (*PROGRAM, "library"):
        for each in _planners:
            each(frame, origin, plan)
    if not (plan.starts or plan.returns or plan.calls or plan.sites or plan.is_entry):
        return None
    return plans.setdefault(code, plan)


def _on_start(code: CodeType, offset: int) -> object:
    try:
        frame = frame_of(code)
        if (plan := plans.get(code) or _plan(code, frame)) is None:
            return DISABLE
        if plan.watched_in is not Plan.period:
            _watch(code, plan)
        for handler in plan.starts:
            handler(frame)
        return None if plan.starts else DISABLE
    except Exception as error:
        pass_on_interruption(error)
        return _failed(error)


def _watch(code: CodeType, plan: Plan) -> None:
    events = {"PY_RETURN": plan.returns, "CALL": plan.calls, "INSTRUCTION": plan.sites}
    monitor.watch(code, *(name for name, handlers in events.items() if handlers))
    plan.watched_in = Plan.period


def _on_return(code: CodeType, offset: int, result: object) -> object:
    try:
        frame = frame_of(code)
        for handler in plans[code].returns:
            handler(frame, result)
    except Exception as error:
        pass_on_interruption(error)
        _failed(error)
    return None


def _on_call(code: CodeType, offset: int, function: object, first: object) -> object:
    try:
        frame = frame_of(code)
        answers = [handler(frame, function, first) for handler in plans[code].calls]
        return DISABLE if all(answer is False for answer in answers) else None
    except Exception as error:
        pass_on_interruption(error)
        return _failed(error)


def _on_instruction(code: CodeType, offset: int) -> object:
    try:
        handler = plans[code].sites.get(offset)
        return DISABLE if handler is None or handler(frame_of(code)) is False else None
    except Exception as error:
        pass_on_interruption(error)
        return _failed(error)


def _failed(error: Exception) -> object:
    if not isinstance(error, RecursionError):  # the program is about to meet its own
        for listener in on_error:
            listener(error)
    return None


CALLBACKS: dict[str, Handler] = {
    "PY_START": _on_start,
    "PY_RETURN": _on_return,
    "CALL": _on_call,
    "INSTRUCTION": _on_instruction,
}
monitor = Monitor(**CALLBACKS)


def start() -> bool:
    """False if Python has no tool id to spare."""
    if not monitor.is_available():
        return False
    Plan.period = object()
    monitor.watch_everywhere("PY_START")
    restart()
    return True
