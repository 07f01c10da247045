"""Stores on models, configs, tokenizers, processors, pipelines and schedulers, and calls of them.

A call of a library's class reads the whole object as it starts, and its layers do the same for themselves. The
program's own classes may take a lock inside a call, so there each attribute is read where the code reads it. So it is
for a holder: a plain object of a class that has been seen to hold a module, or to be held by one.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Literal

from ftsafe._code.resolver import UNKNOWN, attribute_of, own_attributes, value_of
from ftsafe._libraries import home_of_class, is_third_party
from ftsafe._patching.patch import Patch, names_in
from ftsafe._patching.side_table import SideTable
from ftsafe._process.interrupts import suppress
from ftsafe._sync.object_locks import objects as object_lock
from ftsafe._sync.request import block_with
from ftsafe._torch import watched
from ftsafe.diagnose.detector import history, remedies
from ftsafe.diagnose.detector.events import Plan, add_start, at_return, at_start, planner, plans
from ftsafe.diagnose.detector.history import ANY, Change
from ftsafe.diagnose.detector.origins import (
    PROGRAM,
    Origin,
    Route,
    is_library_class,
    module_of,
    origin_of,
    outward,
    place_of,
)
from ftsafe.diagnose.detector.sites import Site, sites_in

Kind = Literal["module", "config", "generation config", "tokenizer", "processor", "pipeline", "scheduler", "holder", ""]

SETTINGS = ModuleType("torch's settings")
"""Stands for what is process-wide, and read by every call of a module."""
SAVED = "saved "
"""Before a weight's name: a change that calls are kept away from, and that only saving can meet."""

_BASES: dict[str, dict[str, Kind]] = {
    watched.MODULES: {"Module": "module"},
    "transformers.configuration_utils": {"PreTrainedConfig": "config", "PretrainedConfig": "config"},
    "transformers.generation.configuration_utils": {"GenerationConfig": "generation config"},
    "transformers.tokenization_utils_base": {"PreTrainedTokenizerBase": "tokenizer"},
    "transformers.feature_extraction_utils": {"FeatureExtractionMixin": "processor"},
    "transformers.image_processing_base": {"ImageProcessingMixin": "processor"},
    "transformers.processing_utils": {"ProcessorMixin": "processor"},
    "transformers.pipelines.base": {"Pipeline": "pipeline"},
    "diffusers.pipelines.pipeline_utils": {"DiffusionPipeline": "pipeline"},
    "diffusers.schedulers.scheduling_utils": {"SchedulerMixin": "scheduler"},
    "peft.config": {"PeftConfigMixin": "config"},
}
_DECODERS = {"decode", "batch_decode"}
_ENTRIES = {"forward", "__call__", "generate", "encode", "step", "scale_model_input", "preprocess", *_DECODERS}
_ENTRIES |= {"tokenize", "pad", "apply_chat_template", "encode_plus", "batch_encode_plus", "predict"}
_READ_BY_DECODERS = ("clean_up_tokenization_spaces", "vocabulary")
_BACKEND_OPTIONS = "truncation and padding"
_STORERS = ("__setattr__", "__delattr__")
_BOOKKEEPING = {"call_count", "_in_target_context_manager", "_decode_use_source_tokenizer", "_is_hf_initialized"}
_BOOKKEEPING |= {"prepare_inputs_for_generation", "_prepare_encoder_decoder_kwargs_for_generation"}  # peft's
_NOTED_BY_SAVING = {"dtype", "torch_dtype", "architectures", "transformers_version", "auto_mapping"}
_MADE_UP = re.compile(r"training|vocabulary|forward hooks|\w+_token(s|_id|_ids|s_ids)?")
"""What calls read, although no class's code spells it."""

_kinds: SideTable[Kind] = SideTable(str)  # type: ignore[arg-type]
_mentions: SideTable[set[str]] = SideTable(set)
_holders: SideTable[bool] = SideTable(bool)


def kind_of(owner: object) -> Kind:
    if (kind := _kinds.get(cls := type(owner))) is None:
        found = (_BASES.get(str(base.__module__), {}).get(base.__name__) for base in type.mro(cls))
        kind = _kinds.setdefault(cls, next(filter(None, found), ""))
    return kind or ("holder" if _holders.get(cls) else "")


def _adopt(owner: object) -> bool:
    kind = type(owner)
    is_plain = kind.__weakrefoffset__ and not issubclass(kind, type | ModuleType) and not watched.is_tensor(owner)
    if is_plain and is_third_party(home := home_of_class(kind)) and not home.startswith("ftsafe."):
        _holders.setdefault(kind, True)
    return bool(kind_of(owner))


def is_watched(owner: object) -> bool:
    """`kind_of`, but it looks whether the object has become a holder."""
    if kind_of(owner):
        return True
    inside = own_attributes(owner)
    return type(inside) is dict and any(kind_of(each) == "module" for each in list(inside.values())) and _adopt(owner)


def _self_in(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0])


@planner
def _plan(frame: FrameType, origin: Origin, plan: Plan) -> None:
    code = frame.f_code
    name = code.co_name
    if name == "__init__" and code.co_argcount and code.co_names and origin in PROGRAM:
        plan.returns.append(_holder_is_born)
    if not code.co_argcount or not (name in _ENTRIES or name in _STORERS) or kind_of(_self_in(frame)) in ("", "holder"):
        return
    if name in _ENTRIES:
        plan.is_entry = True
        plan.starts.append(partial(_called, code.co_varnames[0], name) if origin == "library" else _called_users)
    elif origin == "library":
        plan.starts.append(_storing)


def _called(self: str, entry: str, frame: FrameType) -> None:
    owner = frame.f_locals[self]
    if history.is_new_read(owner, entry) and kind_of(owner):
        _count(owner)
        history.read(frame, _read_by(owner, entry))


def _called_users(frame: FrameType) -> None:
    if history.is_new_read(SETTINGS, ANY):
        _count(_self_in(frame))
        history.read(frame, [(SETTINGS, ANY)])


def _count(called: object) -> None:
    history.count_request()
    history.note("watched", home_of_class(type(called)).partition(".")[0])


def _holder_is_born(frame: FrameType, result: object) -> None:
    if is_watched(owner := _self_in(frame)) and kind_of(owner) == "holder":
        history.born(owner)


def _read_by(owner: Any, entry: str) -> Iterator[tuple[object, str]]:
    kind, inside = kind_of(owner), own_attributes(owner)
    if kind == "tokenizer" and entry in _DECODERS:
        yield from ((owner, name) for name in _READ_BY_DECODERS)
        return
    yield from ((owner, ANY), (type(owner), ANY))
    if kind == "module":
        yield SETTINGS, ANY
        # Nobody calls a list of layers, and compiled code calls no layer at all.
        is_compiled = type(owner).__name__ == watched.COMPILED_MODULE
        layers = [owner]
        for layer in layers:
            children = list(own_attributes(layer).get(watched.CHILDREN, {}).values())
            layers += [child for child in children if child is not None and (is_compiled or _is_container(child))]
        yield from ((layer, ANY) for layer in layers[1:])
    parts = ("config", "scheduler", *("generation_config",) * (entry == "generate" or kind == "pipeline"))
    yield from ((part, ANY) for name in parts if (part := inside.get(name)) is not None and kind_of(part))


def _is_container(layer: object) -> bool:
    return type(layer).__name__ in ("ModuleList", "ModuleDict", "ParameterList", "ParameterDict")


def is_a_watched_method(frame: FrameType) -> bool:
    return bool(frame.f_code.co_argcount) and frame.f_code.co_name != "__init__" and is_watched(_self_in(frame))


def reader_at(site: Site, code: CodeType) -> Callable[[FrameType], bool] | None:
    """Return the handler for an attribute that a method of one of the program's models or their kin reads."""
    return partial(_reading, site) if (start := site.variable) and start.name == code.co_varnames[0] else None


def _reading(site: Site, frame: FrameType) -> bool:
    owner, name = value_of(site.owner, frame), site.name.text
    if not (kind := kind_of(owner)) or not history.is_new_read(owner, f".{name}"):
        return True
    # A holder's flag, heartbeat or new model is meant for the others. What a request stores and reads back is not.
    if history.has_stored(owner, name) if kind == "holder" else is_in_a_call(frame):
        layers = attribute_of(owner, name)
        history.read(frame, [(owner, name), *[(layers, ANY)] * _is_container(layers)])
    return True


def is_in_a_call(frame: FrameType) -> bool:
    return any((plan := plans.get(each.f_code)) is not None and plan.is_entry for each in outward(frame))


@at_start(watched.MODULES, "Module.__init__", "Module.__setstate__")
def _module_is_born(frame: FrameType) -> None:
    history.born(_self_in(frame))
    if history.is_new_read(SETTINGS, watched.DEFAULT_DTYPE):
        history.read(frame, [(SETTINGS, watched.DEFAULT_DTYPE)])


@at_return("copy", "_reconstruct")
def _copy_is_born(frame: FrameType, copy: object) -> None:
    if kind_of(copy):
        history.born(copy)


@at_start("ftsafe.shims.transformers.generation_config", "apply.<locals>.__setattr__")
def _storing(frame: FrameType) -> None:
    values, code, caller = frame.f_locals, frame.f_code, frame.f_back
    if kind_of(owner := values[code.co_varnames[0]]) == "module" and not kind_of(held := values.get("value")):
        _adopt(held)
    if history.is_being_set_up(owner):
        return
    name, *value = (values[variable] for variable in code.co_varnames[1 : code.co_argcount])
    if not isinstance(name, str) or caller is None:
        return
    if not own_attributes(owner) or (caller.f_code.co_name == "__init__" and history.state.records.get(owner) is None):
        history.born(owner)
    elif not _is_inside_store(caller, owner):
        new = value[0] if value else UNKNOWN
        if (old := attribute_of(owner, name)) is UNKNOWN and is_library_class(type(owner)):
            with suppress(Exception):  # a property, or a name that a config or tokenizer maps to another
                old = getattr(owner, name)
        is_a_setting = kind_of(owner) == "generation config" or name == "generation_config"
        changed(frame, owner, name, new, old, setting=(id(owner), name) if is_a_setting else None)


@at_start("ftsafe._settings.attributes", "assign")
def _making_a_setting(frame: FrameType) -> None:
    place, value = frame.f_locals["place"], frame.f_locals["value"]
    if kind_of(owner := place.owner()) == "tokenizer":  # the others' stores have been seen by now
        changed(frame, owner, place.name, value, getattr(owner, place.name, UNKNOWN), setting=place.key)


def _is_inside_store(caller: FrameType, owner: object) -> bool:
    is_watched = (plan := plans.get(caller.f_code)) is not None and _storing in plan.starts
    return is_watched and _self_in(caller) is owner


@at_start(watched.MODULES, "Module.register_parameter", "Module.register_buffer", "Module.add_module")
def _registering(frame: FrameType) -> None:
    if history.is_being_set_up(owner := _self_in(frame)):
        return
    name, value = (frame.f_locals[variable] for variable in frame.f_code.co_varnames[1:3])
    if isinstance(name, str) and frame.f_back is not None and not _is_inside_store(frame.f_back, owner):
        changed(frame, owner, name, value, attribute_of(owner, name))


@at_start("transformers.tokenization_utils_base", "PreTrainedTokenizerBase.add_tokens", "SpecialTokensMixin.add_tokens")
def _adding_tokens(frame: FrameType) -> None:
    if tokens := frame.f_locals.get("new_tokens"):
        words = list(map(str, tokens)) if isinstance(tokens, list | tuple) else [str(tokens)]
        changed(frame, _self_in(frame), "vocabulary", words)


@at_start("transformers.tokenization_utils_tokenizers", "TokenizersBackend.set_truncation_and_padding")
@at_start("transformers.tokenization_utils_fast", "PreTrainedTokenizerFast.set_truncation_and_padding")
def _setting_the_backend(frame: FrameType) -> None:
    """Each call sets these options on the Rust object, so it is hurt only by a call that wants others."""
    code = frame.f_code
    options = [frame.f_locals[variable] for variable in code.co_varnames[1 : code.co_argcount]]
    changed(frame, _self_in(frame), _BACKEND_OPTIONS, options)


@at_return("transformers.tokenization_utils_tokenizers", "TokenizersBackend._encode_plus")
@at_return("transformers.tokenization_utils_fast", "PreTrainedTokenizerFast._batch_encode_plus")
def _has_used_the_backend(frame: FrameType, result: object) -> None:
    if history.has_changed(tokenizer := _self_in(frame), _BACKEND_OPTIONS):
        history.read(frame, [(tokenizer, _BACKEND_OPTIONS)])


def changed(
    frame: FrameType,
    owner: object,
    name: str,
    new: Any = UNKNOWN,
    old: Any = UNKNOWN,
    *,
    is_weight: bool = False,
    meets_writes: bool = True,
    setting: object = None,
    item: str | None = None,
) -> None:
    """`item` stands for a part of the attribute, which only another change of that part can meet."""
    if (history.is_being_set_up(owner) and name != _BACKEND_OPTIONS) or name in _BOOKKEEPING:
        return
    if setting is None and block_with((id(owner), name)):  # the store goes to a value of the request's own
        return
    if _changes_nothing(owner, name, new, old):
        if not history.has_changed(owner, item or name):
            return
        new = old
    kind, route, in_a_call, storer = kind_of(owner), Route(frame), is_in_a_call(frame), _storer(frame)
    is_programs = origin_of(storer) in PROGRAM
    if not is_programs and ((in_a_call and route.passes_ftsafe) or ("config" in kind and name in _NOTED_BY_SAVING)):
        return
    is_kept_apart = _is_kept_apart(kind, frame)
    outlasts = is_kept_apart and is_programs and not (is_weight or in_a_call) and _is_in_a_plain_method(frame)
    if is_kept_apart and not (is_weight or outlasts):
        return
    is_new = not (is_weight or item or " " in name or history.has_changed(owner, name))
    fills_a_gap = is_new and is_programs and old is None and _reads_first(storer, name)
    # A call's first store is most often a cache, or what every call stores, as `self.eval()` does.
    is_usual = _is_nothing(old) or (not is_programs and history.comparable(new) is not UNKNOWN)
    is_first = (is_new and in_a_call and is_usual) or (fills_a_gap and kind == "holder")
    through, is_for_saving = route.function(), is_weight and is_kept_apart
    remedy = remedies.for_store(kind, name, through, is_weight, in_a_call, _is_gated_by_shims(frame))
    change = Change(
        "weights" if is_weight else "attribute",
        f"the {name} of {type(owner).__name__}" if " " in name or name == "vocabulary" else _dotted(owner, name),
        through if through != name else "",
        remedies.SAVING if is_for_saving else remedy,
        reaches_calls=not is_for_saving and (is_weight or "config" in kind or _reaches_calls(owner, name)),
        meets_reads=not is_first and item is None,
        meets_writes=meets_writes and not (is_first or is_for_saving),
        fills_a_gap=fills_a_gap or (item is not None and old is UNKNOWN),
        setting=setting,
        outlasts_its_turn=outlasts,
        stored_at=() if is_programs else (place_of(storer),),
    )
    history.write(frame, owner, SAVED + name if is_for_saving else item or name, change, new, old)


def _changes_nothing(owner: object, name: str, new: Any, old: Any) -> bool:
    if history.is_same(new, old) or type(new) not in (list, tuple, dict) or "torch" not in sys.modules:
        return history.is_same(new, old)
    from ftsafe._models.unchanged import Store  # it imports torch

    return Store(owner, name, new, True, "", False).is_as_good(old, new, lambda: True)


def _is_in_a_plain_method(frame: FrameType) -> bool:
    """It is false inside `exclusive`, and inside a change such as `train`, which is meant for all requests."""
    is_a_change = any(module_of(each) == "ftsafe._models.changes" for each in outward(frame))
    return not is_a_change and not any(claim.is_explicit for claim in history.open_claims())


def _is_nothing(value: Any) -> bool:
    return value is UNKNOWN or value is None or (type(value) in (bool, int, list, dict, tuple) and not value)


def _dotted(owner: object, name: str) -> str:
    return f"{type(owner).__name__}.{name}"


def _storer(frame: FrameType) -> FrameType:
    stores = (each for each in outward(frame) if each.f_code.co_name not in _STORERS and origin_of(each) != "ftsafe")
    return next(stores, frame)


def _reads_first(frame: FrameType, name: str) -> bool:
    loads = (site for site in sites_in(frame.f_code) if site.action == "load" and site.offset < frame.f_lasti)
    return any(site.name.text in (name, f"{name}_id") for site in loads)


def _is_gated_by_shims(frame: FrameType) -> bool:
    """Say whether the outermost call here is one that the shims would have made take turns."""
    calls = [each for each in outward(frame) if (plan := plans.get(each.f_code)) is not None and plan.is_entry]
    bases = [base for call in calls[-1:] for base in type(_self_in(call)).__mro__]
    return any(is_library_class(base) and not base.__module__.startswith("torch.") for base in bases)


def _is_kept_apart(kind: Kind, frame: FrameType) -> bool:
    """Say whether one of ftsafe's locks keeps other requests' calls away from this store."""
    for claim in history.open_claims():
        if claim.is_explicit:  # `exclusive` does not cover a tokenizer that is called by itself
            if not claim.mode.is_read and kind not in ("tokenizer", "processor"):
                return True
        elif claim.lock is object_lock:  # `Module.to` holds it against other conversions only
            if frame.f_code.co_qualname != watched.CONVERT:
                return True
        elif not claim.lock.nests:  # those guard settings
            return True
    return False


def _reaches_calls(owner: object, name: str) -> bool:
    """False for what a program keeps on an object for itself, such as a count of requests."""
    if _MADE_UP.fullmatch(name) or any(name in table for table in watched.tables_in(own_attributes(owner))):
        return True
    if (known := _mentions.get(type(owner))) is None:
        known = _mentions.setdefault(type(owner), set(_mentioned_by(type(owner))))
    return name in known


def _mentioned_by(kind: type) -> Iterator[str]:
    for base in filter(is_library_class, kind.__mro__):
        for name, member in vars(base).copy().items():
            yield name
            function = inspect.unwrap(getattr(member, "fget", None) or member) if _is_code(member) else None
            if isinstance(function, FunctionType):
                yield from names_in(function.__code__)


def _is_code(member: object) -> bool:
    return isinstance(member, FunctionType | property | classmethod | staticmethod)


def _give_stores_a_frame(module: ModuleType, patch: Patch) -> None:
    """A class that leaves its stores to `object` would send no event."""
    for kind in {vars(module)[name] for name in _BASES[module.__name__] if name in vars(module)}:
        if kind.__setattr__ is object.__setattr__:
            patch.set(kind, "__setattr__", _passing_on(kind))


def _passing_on(kind: Any) -> Callable[[object, str, object], None]:
    def __setattr__(self: Any, name: str, value: object) -> None:
        super(kind, self).__setattr__(name, value)

    add_start(__setattr__.__code__, None, _storing)
    return __setattr__


ON_IMPORT = dict.fromkeys(_BASES, _give_stores_a_frame)
