"""The private names of torch that code outside this package has to spell: what shims mend, and a module's insides.

Each is given with its full path, which the tests follow on every stack. `()` in a path makes an instance.
"""

import re
from typing import Any

import torch

PATHS: dict[str, bool] = {}
"""Whether each path is in every supported release."""


def _path(path: str, *, always: bool = True) -> str:
    PATHS[path] = always
    return path


def _name(path: str, *, always: bool = True) -> str:
    return _path(path, always=always).rpartition(".")[2]


def find(path: str) -> Any:
    """Return what a path names. Its modules must have been imported."""
    found: Any = torch
    for name in path.split(".")[1:]:
        found = getattr(found, name.removesuffix("()"))
        found = found() if name.endswith("()") else found
    return found


# Modules
CHILDREN = _name("torch.nn.Module()._modules")
PARAMETERS = _name("torch.nn.Module()._parameters")
BUFFERS = _name("torch.nn.Module()._buffers")
TRANSIENT_BUFFERS = _name("torch.nn.Module()._non_persistent_buffers_set")
FORWARD_HOOKS = tuple(name for name in vars(torch.nn.Module()) if name.endswith(("forward_hooks", "forward_pre_hooks")))
GLOBAL_HOOKS = [each for name, each in vars(torch.nn.modules.module).items() if re.fullmatch("_global_.*hooks", name)]
"""The tables themselves, which each call of a layer reads."""
OUTER_CALL = _name("torch.nn.Module._wrapped_call_impl")
CALL = _name("torch.nn.Module._call_impl")
COMPILED_CALL = _name("torch.nn.Module._compiled_call_impl")
CONVERT = _name("torch.nn.Module._apply")
REPLICATE = _name("torch.nn.Module._replicate_for_data_parallel")
HOOK_WALKERS = (CALL, _name("torch.nn.Module._get_backward_hooks"), _name("torch.nn.Module._get_backward_pre_hooks"))
WRAPPED_HOOK = _name("torch.nn.modules.module._WrappedHook")
INFER_PARAMETERS = _name("torch.nn.modules.lazy.LazyModuleMixin._infer_parameters")
LAZY_HOOK = _name("torch.nn.LazyBatchNorm1d()._initialize_hook")
FUNCTIONAL_CALL = _name("torch.nn.utils.stateless._functional_call")
SWAP_WEIGHTS = _name("torch.nn.utils.stateless._reparametrize_module")
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = (COMPILED_CHILD, "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
"""Under these, torch's wrappers keep the module that they were given."""

# Tensors
VERSION = _name("torch.Tensor._version")
LOCAL_SHARD = _name("torch.distributed.tensor.DTensor._local_tensor")
MAKE_SUBCLASS = _path("torch.Tensor._make_subclass")

# Switches
PARAMETRIZE_CACHE = _name("torch.nn.utils.parametrize._cache")
PARAMETRIZE_DEPTH = _name("torch.nn.utils.parametrize._cache_enabled")
PARAMETRIZE_READER = _name("torch.nn.utils.parametrize._inject_property")
CHECKPOINT_EARLY_STOP = _name("torch.utils.checkpoint._enable_checkpoint_early_stop")
CHECKPOINT_DEBUG = _name("torch.utils.checkpoint._checkpoint_debug_enabled")
ALLOWS_MUTATION = _name("torch.autograd.graph._allow_mutation_on_saved_tensors_enabled")
AUTOCAST_IS_ON = _name("torch.cpu.amp.autocast()._enabled")
SET_ATTENTION_FLAGS = _name("torch.nn.attention._sdpa_kernel")
EINSUM_SETTERS = {name: _name(f"torch.backends.opt_einsum._set_{name}") for name in ("enabled", "strategy")}
EXPORTS_FLAGS = _name("torch.export._trace._ignore_backend_decomps")
FUNCTORCH_TRANSFORMS = _path("torch._functorch.eager_transforms")

DISPATCH = _path("torch.utils._python_dispatch")
DISPATCH_FLAGS = (
    _name(f"{DISPATCH}._is_in_torch_dispatch_mode"),
    _name(f"{DISPATCH}._is_in_non_infra_torch_dispatch_mode"),
    _name(f"{DISPATCH}._is_in_any_mode_without_ignore_compile_internals"),
)
FAKE_KERNELS = _path("torch._library.fake_impl")
DISPATCH_DEPTH = _path("torch._C._len_torch_dispatch_stack")
START_PROFILE = _name("torch.autograd.profiler.profile._prepare_trace")

# Rewinding a generator
VMAP = _path("torch._functorch.vmap")
CHUNKED_VMAP = _name(f"{VMAP}._chunked_vmap")
RUN_CHECKPOINT = _name("torch.utils.checkpoint._checkpoint_impl", always=False)
DYNAMO_UTILITIES = _path("torch._dynamo.utils")
DYNAMO_SOURCES = _path("torch._dynamo.source")

# Unpickling
UTILITIES = _path("torch._utils")
UNCHECKED_SPARSE = _name(f"{UTILITIES}._sparse_tensors_to_validate", always=False)
OWN_UNCHECKED_SPARSE = _name(f"{UTILITIES}._get_sparse_tensors_to_validate", always=False)
LOAD_STATE = _name("torch.serialization._serialization_tls")
UNPICKLER = _path("torch._weights_only_unpickler")
SAFE_GLOBALS = _name(f"{UNPICKLER}._marked_safe_globals_set")
SAFE_GLOBALS_BLOCK = _name(f"{UNPICKLER}._safe_globals")
READ_SAFE_GLOBALS = _name(f"{UNPICKLER}._get_user_allowed_globals")
ADD_SAFE_GLOBALS = _name(f"{UNPICKLER}._add_safe_globals")
REMOVE_SAFE_GLOBALS = _name(f"{UNPICKLER}._remove_safe_globals")
CLEAR_SAFE_GLOBALS = _name(f"{UNPICKLER}._clear_safe_globals")

# Tracing and compiling
SYMBOLIC_TRACE = _path("torch.fx._symbolic_trace")
FX_PATCH = _name(f"{SYMBOLIC_TRACE}._PatchedFnSetAttr")
FX_TRACING_FLAG = _name(f"{SYMBOLIC_TRACE}._is_fx_tracing_flag", always=False)
MAKE_FX_TRACER = _name("torch.fx.experimental.proxy_tensor._MakefxTracer")
COMPILING_FLAG = _name("torch.compiler._is_compiling_flag", always=False)
SCRIPTING = _path("torch.jit._recursive")
CALLBACK_FROM_STANCE = _name("torch._dynamo.eval_frame._callback_from_stance")
EVAL_FRAME = _path("torch._dynamo.eval_frame")
STANCE = _name(f"{EVAL_FRAME}._stance")
SET_STANCE = _name(f"{EVAL_FRAME}._set_stance")
CONFIGS = _path("torch.utils._config_module")
CONFIG_ENTRY = _name(f"{CONFIGS}._ConfigEntry")
CONFIG_PATCHER = _name(f"{CONFIGS}.ConfigModule._make_closure_patcher")
CONFIG_IS_DIRTY = _name("torch.compiler.config._is_dirty", always=False)
CONFIG_OWN_IS_DIRTY = _name("torch.compiler.config._hash_dirty_var", always=False)
EXPORT_ENTRY_POINTS = {
    "torch.export._trace": [_name("torch.export._trace._export")],
    "torch._export.serde.serialize": ["GraphModuleDeserializer.deserialize"],
    "torch._functorch.aot_autograd": ["aot_export_module", "create_aot_state"],
    "torch._inductor": ["aoti_compile_and_package", "aot_compile"],
}
RETIRED_EXPORT_ENTRY_POINTS = {"torch._functorch.aot_autograd": ["create_aot_dispatcher_function"]}

# Devices
EXTENSION = _path("torch._C")
CUDA_INIT = _name("torch._C._cuda_init", always=False)  # a build for the CPU has none
CUDA_LAZY_INIT = _name("torch.cuda._lazy_init")
REGISTER_BACKEND = _name("torch._register_device_module")
PLUG_IN_BACKEND_NAME = _path("torch._C._get_privateuse1_backend_name")
