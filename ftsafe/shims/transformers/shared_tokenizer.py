"""A tokenizer call sets truncation, padding, special-token splitting and source or target mode on the shared object.

One call at a time has the tokenizer itself, so a lone thread leaves it exactly as on stock. A call that finds it taken
runs on a proxy: a shallow copy of the Python object over a spare backend.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Function, Patch, names_in
from ftsafe._patching.subclasses import for_each_subclass
from ftsafe._sync import request
from ftsafe.shims.transformers._backends import Leases

_STEPS = {"_encode_plus", "_batch_encode_plus", "set_truncation_and_padding", "_switch_to_target_mode"}
_STEPS |= {"encode_special_tokens", "encode_batch", "init_backend"}
_SETS_LANGUAGE = {"_build_translation_inputs", "prepare_seq2seq_batch"}


def apply(module: ModuleType, patch: Patch) -> None:
    leases = Leases(patch)

    def guard_class(kind: type) -> None:
        for name, value in vars(kind).copy().items():
            if name == "as_target_tokenizer":
                patch.wrap(kind, name, lambda block: _in_target_mode(block, leases))
            elif isinstance(value, FunctionType) and _begins_a_call(name, value):
                patch.wrap(kind, name, lambda method: _with_own_options(method, leases))

    base = module.PreTrainedTokenizerBase
    for_each_subclass(patch, base, guard_class, leave_out=base.__mro__[1:])


def _begins_a_call(name: str, method: FunctionType) -> bool:
    if name in _SETS_LANGUAGE or name == "__call__":
        return True
    if name == "_decode":  # Marian's chooses the source or the target vocabulary
        return "_decode_use_source_tokenizer" in names_in(method.__code__)
    return not name.startswith("_") and name not in _STEPS and not _STEPS.isdisjoint(names_in(method.__code__))


def _with_own_options(method: Function, leases: Leases) -> Function:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        lease = leases.of(self)
        lock = lease.lock
        if not lock.acquire(False):
            if not leases.is_fast(self):
                return call(_stand_in(self, leases), *args, **kwargs)
            with lease.spare(self._tokenizer) as spare:
                if spare is not None:
                    return call(_stand_in(self, leases, _tokenizer=spare), *args, **kwargs)
            lock.acquire()
        try:
            return method(self, *args, **kwargs)
        finally:
            lock.release()

    return call


def _stand_in(tokenizer: Any, leases: Leases, **replaced: Any) -> Any:
    proxy = object.__new__(type(tokenizer))
    # The mode is set anew, because the other call may be in target mode just now.
    is_target = request.lookup((_in_target_mode, id(tokenizer)), False)
    vars(proxy).update(vars(tokenizer), _in_target_context_manager=is_target, **replaced)
    if switch := getattr(type(tokenizer), "_switch_to_target_mode" if is_target else "_switch_to_input_mode", None):
        with leases.of(proxy).lock:
            switch(proxy)
    return proxy


def _in_target_mode(block: Function, leases: Leases) -> Function:
    @contextmanager
    def target_block(self: Any) -> Iterator[None]:
        with leases.of(self).lock, Overrides({(_in_target_mode, id(self)): True}), block(self):
            yield

    return target_block
