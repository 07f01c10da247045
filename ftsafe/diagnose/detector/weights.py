"""Changes of weights in place. A tensor is traced to its modules by its memory, which `.data` and views share."""

from functools import partial, reduce
from types import FrameType, MethodDescriptorType
from typing import Any
from weakref import ref

from ftsafe._code.resolver import UNKNOWN, attribute_of, own_attributes
from ftsafe._patching.side_table import SideTable
from ftsafe._torch import watched
from ftsafe.diagnose.detector import history
from ftsafe.diagnose.detector.events import Handler, Plan, at_return, at_start, planner
from ftsafe.diagnose.detector.objects import SAVED, changed, kind_of
from ftsafe.diagnose.detector.origins import PROGRAM, Origin, module_of
from ftsafe.diagnose.detector.sites import Site, memory_behind

_KEEP_THE_VALUES = {"requires_grad_", "detach_", "share_memory_"}
_FIRST_SWEEP = 4096
_before: SideTable[dict[str, object]] = SideTable(dict)


class _Holders:
    """By the address of a storage: the modules and names that have held a tensor in it.

    A tensor is listed by the thread that gives it to a module. To look at another thread's could crash the program.
    """

    by_storage: dict[int, dict[tuple[int, str], ref[object]]] = {}  # noqa: RUF012
    sweep_at = _FIRST_SWEEP


def _list(module: object, tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        if memory := watched.memory_of(tensor):
            holders = _Holders.by_storage.setdefault(memory[0], {})
            for key in [key for key, holder in holders.copy().items() if holder() is None] if len(holders) < 9 else ():
                holders.pop(key, None)
            holders[id(module), name] = ref(module)
    if len(_Holders.by_storage) > _Holders.sweep_at:
        for address, holders in _Holders.by_storage.copy().items():
            if all(holder() is None for holder in holders.copy().values()):
                _Holders.by_storage.pop(address, None)
        _Holders.sweep_at = max(2 * len(_Holders.by_storage), _FIRST_SWEEP)


def _holders_of(tensor: Any) -> list[tuple[object, str]]:
    if (memory := watched.memory_of(tensor)) is None:
        return []
    found = []
    for (_, name), holder in _Holders.by_storage.get(memory[0], {}).copy().items():
        if (module := holder()) is not None:
            held = watched.memory_of(watched.weights_in(own_attributes(module)).get(name))
            if held and held[0] == memory[0] and held[1] < memory[2] and memory[1] < held[2]:
                found.append((module, name))
    return found


@at_return(watched.MODULES, "Module.register_parameter", "Module.register_buffer", "Module.__setstate__")
@at_return(watched.MODULES, watched.CONVERT, watched.LOAD_OWN_WEIGHTS)
def _has_new_weights(frame: FrameType, result: object) -> None:
    module = frame.f_locals["self"]
    _list(module, watched.weights_in(own_attributes(module)))


@at_start(watched.MODULES, watched.LOAD_OWN_WEIGHTS)
def _loading(frame: FrameType) -> None:
    module, given, prefix = (frame.f_locals[name] for name in ("self", "state_dict", "prefix"))
    for name in watched.weights_in(own_attributes(module)):
        if isinstance(given, dict) and dict.__contains__(given, prefix + name):
            changed(frame, module, name, is_weight=True)


@at_start(*watched.SWAP_WEIGHT)
@at_start("accelerate.utils.modeling", "set_module_tensor_to_device")
def _replacing(frame: FrameType) -> None:
    """These go straight to a module's tables, for `functional_call` and for offloading."""
    module, path = (frame.f_locals[variable] for variable in frame.f_code.co_varnames[:2])
    *layers, name = path.split(".")
    if kind_of(module := reduce(attribute_of, layers, module)):
        changed(frame, module, name, is_weight=True)


@at_start("torch.serialization", "save")
@at_start("safetensors.torch", "save", "save_file")
def _saving(frame: FrameType) -> None:
    """A state dict shares the weights' memory, so they are read as it is written out, not as it is made."""
    pending, seen, found = [frame.f_locals[frame.f_code.co_varnames[0]]], set(), []
    for each in pending:
        if watched.is_tensor(each):
            found += _holders_of(each)
        elif id(each) not in seen:
            seen.add(id(each))
            inside = own_attributes(each) if kind_of(each) == "module" else each
            if issubclass(type(inside), dict | list | tuple):
                pending += list(dict.values(inside) if issubclass(type(inside), dict) else inside)
    history.read(frame, [(module, prefix + name) for module, name in found for prefix in ("", SAVED)])


@planner
def _plan(frame: FrameType, origin: Origin, plan: Plan) -> None:
    code, module = frame.f_code, module_of(frame)
    if (origin in PROGRAM or module == "torch.nn.init") and any(map(_is_in_place, code.co_names)):
        plan.calls.append(_calling)
    if code.co_name == "step" and module.startswith("torch.optim.") and "param_groups" in code.co_names:
        plan.starts.append(_stepping)


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_") and name not in _KEEP_THE_VALUES


def _calling(frame: FrameType, function: Any, first: object) -> bool:
    if type(function) is not MethodDescriptorType or not _is_in_place(function.__name__):
        return False
    _changing(frame, first)
    return True


def _stepping(frame: FrameType) -> None:
    for group in own_attributes(frame.f_locals["self"]).get("param_groups", ()):
        for parameter in group["params"]:
            if parameter.requires_grad:
                _changing(frame, parameter)


def _changing(frame: FrameType, tensor: object) -> None:
    for module, name in _holders_of(tensor):
        changed(frame, module, name, is_weight=True, meets_writes=False)  # each may be writing rows of its own


def writer_at(site: Site) -> Handler:
    """Return the handler for `weight += ...`, `weight[...] = ...` or `weight.data = ...`."""
    return partial(_writing, site)


def _writing(site: Site, frame: FrameType) -> bool:
    if not watched.is_tensor(tensor := memory_behind(frame, site.owner)):
        return tensor is UNKNOWN or tensor is None
    _changing(frame, tensor)
    if site.action == "store" and watched.is_tensor(new := memory_behind(frame, site.value)):
        for module, name in _holders_of(tensor):
            _list(module, {name: new})
    return True


@at_start(watched.MODULES, watched.CONVERT)
def _converting(frame: FrameType) -> None:
    """`Module.to` changes nothing if the weights are as it wants them, which shows only afterwards."""
    module = frame.f_locals["self"]
    _before[module].update(_layout(module))


@at_return(watched.MODULES, watched.CONVERT)
def _converted(frame: FrameType, result: object) -> None:
    if before := _before.get(module := frame.f_locals["self"]):
        for name, layout in _layout(module).items():
            changed(frame, module, name, layout, before.get(name, UNKNOWN), is_weight=True)


def _layout(module: object) -> dict[str, object]:
    weights = watched.weights_in(own_attributes(module))
    return {name: watched.layout_of(tensor) for name, tensor in weights.items()}
