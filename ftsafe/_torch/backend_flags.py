"""torch's C++ backend flags as staged state: the flags, the ops that read them, and the guards around both.

An op is guarded only once two views differ in a flag that it reads. The guard is a kernel, so it is met by every route
to the op, backward passes and compiled code included, and no function loses its identity. It is never removed, since
torch cannot unregister while other threads dispatch.
"""

import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ftsafe._overrides.staged import Staged, Values
from ftsafe._patching.patch import Function, Patch
from ftsafe._process.interrupts import pass_on_interruption, suppress
from ftsafe._sync.object_locks import locked
from ftsafe._torch.eager import never_compiled, unless_compiling
from ftsafe._torch.random_ops import has_kernel

_ATTENTION = (
    "scaled_dot_product_attention _fused_sdp_choice _native_multi_head_attention _transformer_encoder_layer_fwd"
)
_CONVOLUTION = "_convolution convolution_backward"
_RECURRENT = "lstm gru rnn_tanh rnn_relu _cudnn_rnn_backward mkldnn_rnn_layer_backward"
_PRODUCTS = "mm addmm addmm_ _addmm_activation bmm baddbmm baddbmm_ addbmm addbmm_ addmv addmv_ dot _int_mm"
_CUDNN = f"{_CONVOLUTION} {_RECURRENT} _batch_norm_impl_index _batch_norm_with_update ctc_loss grid_sampler"
_PRECISION = f"{_CONVOLUTION} {_RECURRENT} {_PRODUCTS}"
_PRECISIONS = "generic.all cuda.all mkldnn.all cuda.conv cuda.rnn cuda.matmul mkldnn.conv mkldnn.rnn mkldnn.matmul"

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_UNUSED_BACKEND = torch.DispatchKeySet(torch.DispatchKey.IPU)
_native = dict(vars(torch._C))  # before any is guarded


class _Flag(NamedTuple):
    getter: str
    setter: str
    ops: str
    keys: tuple[str, ...] = ()
    """The leading arguments of both functions."""

    def functions(self) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
        # In later releases a precision can be had as it is stored, before it inherits one.
        options = {"raw": True} if self.keys and hasattr(torch.backends, "_get_fp32_precision_state") else {}
        return partial(_native[self.getter], *self.keys, **options), partial(
            _native[self.setter], *self.keys, **options
        )


def _named(names: str, ops: str) -> list[_Flag]:
    return [_Flag(f"_get_{name}", f"_set_{name}", ops) for name in names.split()]


class Flags(Staged):
    def __init__(self, name: str, flags: Iterable[_Flag], readers: str, writers: Iterable[_Flag] = ()) -> None:
        """`readers` and `writers` are further functions of torch's extension that read or change these flags."""
        super().__init__(name)
        self._flags = {flag: flag.functions() for flag in flags if flag.getter in _native}
        self._writers = {flag.setter: flag for flag in (*self._flags, *writers) if flag.setter in _native}
        self._readers = _native.keys() & {*readers.split(), *(flag.getter for flag in self._writers.values())}
        self._patch: Patch | None = None
        self._guarded: set[str] = set()
        self._library = torch.library.Library("aten", "IMPL")

    def read(self) -> Values:
        values: Values = {}
        for flag, (get, _) in self._flags.items():
            try:  # `suppress` would double the cost of a block
                values[flag] = get()
            except RuntimeError as error:  # the program has mixed torch's two interfaces to TF32
                pass_on_interruption(error)
        return values

    def write(self, values: Values) -> None:
        now = self.read()
        for flag, (_, put) in self._flags.items():
            if values.get(flag) is not None and values[flag] != now.get(flag):
                put(values[flag])
                now = self.read()  # one setter may change several

    def guard(self) -> None:
        if self._patch is not None:
            return
        with locked(self):
            if self._patch is None:
                patch = self._guard_functions()
                with self.alone("the first block beside another thread") as own:
                    own.values = self.read()
                    for flag in self._flags:
                        if (
                            len(
                                {
                                    repr(view.values.get(flag))
                                    for view in (self.common, *self.views.copy())
                                    if view.values
                                }
                            )
                            > 1
                        ):
                            self._guard_ops(flag.ops)
                self._patch = patch

    def unguard(self) -> None:
        with locked(self), self.alone("uninstall()"):
            if self._patch is not None:
                self._patch.undo()
                self._patch = None

    def _guard_functions(self) -> Patch:
        patch = Patch()
        guards = {name: partial(self._reading, name) for name in self._readers}
        guards |= {name: partial(self._writing, flag) for name, flag in self._writers.items()}
        for name, guard in guards.items():
            patch.wrap(torch._C, name, unless_compiling(guard))
        guarded = {id(_native[name]): vars(torch._C)[name] for name in guards}
        for module in [module for name, module in sys.modules.copy().items() if name.startswith("torch.backends.")]:
            for flag in vars(type(module)).values():  # such as `cudnn.enabled`, which holds the functions themselves
                for role, function in vars(flag).items() if isinstance(flag, torch.backends.ContextProp) else ():
                    if id(function) in guarded:
                        patch.set(flag, role, guarded[id(function)])
        return patch

    def _reading(self, name: str, stock: Function) -> Function:
        return partial(self.call, name, stock)

    def _writing(self, flag: _Flag, stock: Function) -> Function:
        def write(*args: Any, **kwargs: Any) -> Any:
            with self.alone(flag.setter):
                is_new = True
                with suppress(RuntimeError, TypeError):  # bad arguments are for the setter to name
                    is_new = not args or _native[flag.getter](*args[:-1], **kwargs) != args[-1]
                if is_new and self.views:
                    self._guard_ops(flag.ops)
                return stock(*args, **kwargs)

        return write

    def _guard_ops(self, ops: str) -> None:
        if self._guarded.issuperset(ops.split()):
            return
        with locked(self._library):
            for name in set(ops.split()) - self._guarded:
                for overload in _overloads().get(name, ()):
                    self._guard_op(getattr(getattr(torch.ops.aten, name), overload))
                self._guarded.add(name)

    def _guard_op(self, op: Any) -> None:
        # An op that is made of others is taken apart at autograd's key, and under inference mode only further down.
        is_composite = has_kernel(op.name(), _COMPOSITE.name)
        for key in ["BackendSelect", *(["AutogradCPU", "AutogradCUDA"] if is_composite else [])]:
            if not has_kernel(op.name(), key):
                kernel = self._below_autograd(op) if key == "BackendSelect" else self._in_autograds_place(op)
                self._library.impl(op, kernel, key, with_keyset=True)

    def _below_autograd(self, op: Any) -> Function:
        what, redispatch = op.name(), op._handle.redispatch_boxed

        @never_compiled
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            return self.call(what, redispatch, keyset.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)

        return kernel

    def _in_autograds_place(self, op: Any) -> Function:
        # An unused backend's key leads to the composite kernel too. Calling a saved kernel would keep the GIL.
        what, composite = op.name(), partial(op._handle.redispatch_boxed, _UNUSED_BACKEND)

        @never_compiled
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            is_traced = torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PythonDispatcher)
            return self.call(
                what, op.py_kernels.get(_COMPOSITE, composite) if is_traced else composite, *args, **kwargs
            )

        return kernel


@cache
def _overloads() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            found.setdefault(name, []).append(overload or "default")
    return found


attention_flags = Flags(
    "torch's choice of attention kernels",
    [
        *(
            _Flag(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}", _ATTENTION)
            for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
        ),
        *_named("sdp_priority_order", _ATTENTION),
    ],
    readers="_can_use_flash_attention _can_use_mem_efficient_attention _can_use_cudnn_attention",
)
library_flags = Flags(
    "torch's flags for cuDNN, oneDNN and their like",
    [
        *_named("cudnn_enabled cudnn_benchmark cudnn_deterministic cudnn_depthwise_kernel miopen_immediate", _CUDNN),
        _Flag("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit", _CONVOLUTION),
        *_named("mkldnn_enabled", f"{_PRECISION} gelu gelu_ gelu_backward"),
        *_named("mkldnn_deterministic onednn_allow_tf32", _PRECISION),
        *_named("nnpack_enabled", _CONVOLUTION),
        # In this order: these two also set precisions, and a precision inherits from those before it.
        *_named("cudnn_allow_tf32", _CUDNN),
        *_named("float32_matmul_precision", _PRECISION),
        *(
            _Flag("_get_fp32_precision_getter", "_set_fp32_precision_setter", _PRECISION, tuple(key.split(".")))
            for key in _PRECISIONS.split()
        ),
    ],
    readers="_select_conv_backend _select_batch_norm_backend _conv_determine_backend_memory_format",
    writers=_named("cublas_allow_tf32", _PRECISION),
)
