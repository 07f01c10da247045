"""The shared random generators of torch, Python and numpy. Seeding is a write, and a draw is a read.

Draws do not race with each other: requests that seed nothing expect any numbers.
"""

import random
import sys
from functools import partial
from types import BuiltinFunctionType, FrameType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

from ftsafe._overrides.proxies import proxy_behind
from ftsafe._torch import watched
from ftsafe.diagnose.detector import history, remedies
from ftsafe.diagnose.detector.events import Plan, at_start, planner
from ftsafe.diagnose.detector.history import Change
from ftsafe.diagnose.detector.origins import Origin, Route, module_of
from ftsafe.diagnose.detector.sites import calls_that_may_name

_GENERATORS = ModuleType("the shared generators")
_PYTHONS = random.random.__self__  # type: ignore[attr-defined]
_DROPOUTS = {"dropout", "dropout_", "feature_dropout", "alpha_dropout"}
_TORCH_DRAWS = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "multinomial"}
_TORCH_DRAWS |= {"bernoulli", "normal", "poisson", "normal_", "uniform_", "bernoulli_", "exponential_", "random_"}
_TORCH_DRAWS |= _DROPOUTS
_FUNCTIONS = ("function", "method", "builtin_function_or_method", "cython_function_or_method")
_SEEDS = {"seed", "setstate", "set_state"}
_NAMES = {*_TORCH_DRAWS, *_SEEDS, *random.__all__, "permutation", "standard_normal", "random_sample"}


@at_start("torch.random", "manual_seed", "seed", "set_rng_state")
def _seeding_torch(frame: FrameType) -> None:
    if not watched.draws_privately():
        _seeding(frame, "torch", is_restoring=frame.f_code.co_name == "set_rng_state")


def _seeding(frame: FrameType, library: str, *, is_restoring: bool) -> None:
    route = Route(frame)
    callers = [each for each in route.through_libraries if "<locals>" not in each.f_code.co_qualname]  # no decorators
    if not any(watched.is_internal(module_of(each)) for each in callers[:3]):
        state = f"{library}'s shared random generator"
        change = Change("seed", state, route.function(), remedies.SEED, setting=f"{library}'s seed")
        history.write(frame, _GENERATORS, library, change._replace(meets_writes=False))
        if not is_restoring:  # whoever seeds means to draw, perhaps in a way that sends no event
            history.write(frame, _GENERATORS, state, change)


@planner
def _plan(frame: FrameType, origin: Origin, plan: Plan) -> None:
    if not _NAMES.isdisjoint(frame.f_code.co_names) and not watched.is_internal(module_of(frame)):
        plan.calls.append(partial(_calling, calls_that_may_name("generator", frame.f_code)))


def _calling(with_generator: set[int], frame: FrameType, function: Any, first: Any) -> bool:
    if not (library := _library_of(function, first)):
        return proxy_behind(function) is not None  # it is there only while some request is inside `ftsafe.rng`
    if (name := function.__name__) in _SEEDS:
        _seeding(frame, library, is_restoring=name != "seed")
    elif (
        name not in ("getstate", "get_state")
        and (library != "torch" or _draws_from_torchs(frame, name, first, frame.f_lasti in with_generator))
        and history.is_new_read(_GENERATORS, library)
    ):
        history.read(frame, [(_GENERATORS, library)])
    return True


def _library_of(function: Any, first: object) -> str:
    kind = type(function)
    if kind in (BuiltinFunctionType, MethodDescriptorType) and function.__name__ in _TORCH_DRAWS:
        is_method = kind is MethodDescriptorType
        if watched.is_tensor(first) if is_method else function.__module__ == "torch":
            return "torch"
    if kind is FunctionType and function.__name__ == "seed" and not proxy_behind(function):  # numpy's, behind the shim
        function = vars(function).get("__wrapped__", function)
    if kind.__name__ not in _FUNCTIONS:
        return ""
    owner = getattr(function, "__self__", first)  # a bound method may have been taken apart already
    if owner is _PYTHONS:
        return "Python"
    if (numpys := sys.modules.get("numpy.random.mtrand")) is None:
        return ""
    is_numpys = function is vars(numpys).get(function.__name__) or (
        owner is not None and owner is vars(numpys).get("_rand")
    )
    return "numpy" if is_numpys and function.__name__ in vars(numpys).get("__all__", ()) else ""


def _draws_from_torchs(frame: FrameType, name: str, first: Any, names_a_generator: bool) -> bool:
    values = frame.f_locals
    if names_a_generator and values.get("generator", True) is not None:
        return False
    if name in _DROPOUTS and not (values.get("training") is True and values.get("p")):
        return False
    return not watched.draws_privately() and not (watched.is_tensor(first) and watched.is_on_meta(first))
