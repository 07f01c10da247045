"""The records of the shims for torch. They load with `import ftsafe.auto`, so nothing else belongs here."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "torch.device_copies",
        ("torch",),
        "empty_cache() releases device memory while another thread's .to() copy is in flight.",
        "https://github.com/pytorch/pytorch/issues/196257",
    ),
    Shim(
        "torch.graph_capture",
        ("torch",),
        "A CUDA graph capture makes other threads' GPU calls raise, and they spoil the capture.",
    ),
    Shim(
        "torch.graph_trees",
        ("torch._inductor.cudagraph_trees",),
        "Threads that call a function compiled with mode='reduce-overhead' get each other's values.",
    ),
    Shim(
        "torch.cuda_linalg",
        ("torch",),
        "Threads that make the first CUDA linalg call together get 'lazy wrapper should be called at most once'.",
        "https://github.com/pytorch/pytorch/issues/90613",
    ),
    Shim(
        "torch.autocast_cache",
        ("torch",),
        "autocast's weight cache is shared, so a thread gets another's stale, detached or differently typed cast.",
    ),
    Shim(
        "torch.safe_globals",
        ("torch",),
        "One thread's safe_globals lets every thread unpickle those classes, and its exit takes them from all.",
    ),
    Shim(
        "torch.parametrize_cache",
        ("torch.nn.utils.parametrize",),
        "One thread's parametrize.cached() makes every thread read stale weights.",
    ),
    Shim(
        "torch.hook_ids",
        ("torch",),
        "Hooks registered at once, even on different modules, can get one id, so one overwrites another.",
    ),
    Shim(
        "torch.hooks_in_forward",
        ("torch",),
        "Adding or removing a hook while another thread runs the module raises, or crashes the process.",
    ),
    Shim(
        "torch.lazy_init",
        ("torch",),
        "Two threads that make a lazy module's first call both initialise it.",
    ),
    Shim(
        "torch.module_to",
        ("torch",),
        "Two Module.to calls at once corrupt the weights or crash the process.",
    ),
    Shim(
        "torch.every_module",
        ("torch",),
        "A module that keeps state on itself during a call gives one thread's state to another.",
    ),
    Shim(
        "torch.changes",
        ("torch", "torch.nn.utils.prune"),
        "load_state_dict, to(), train() or a change of adapter lands in the middle of another thread's call.",
    ),
    Shim(
        "torch.settings",
        (
            "torch",
            "numpy.random",
            "anyio.to_thread",
            "trio",
            "scipy.stats._distn_infrastructure",
            "scipy.stats._multivariate",
        ),
        "A request's seed, default dtype or hook is replaced by, or reaches, another request that sets its own.",
    ),
    Shim(
        "torch.functional_call",
        ("torch",),
        "Overlapping functional_call calls run with each other's weights, and leave them in the module.",
    ),
    Shim(
        "torch.backend_flags",
        ("torch", "torch.export._trace"),
        "Every thread gets the flags of an sdpa_kernel or cudnn.flags block, or an export, and overlaps leave them on.",
    ),
    Shim(
        "torch.forward_ad",
        ("torch",),
        "Two threads in forward-mode AD count as nested: they raise, or lose their tangents.",
    ),
    Shim(
        "torch.checkpoint_flags",
        ("torch", "torch.utils.checkpoint"),
        "One thread's switches for checkpointing and saved tensors apply to every thread.",
    ),
    Shim(
        "torch.generator_rewinds",
        (
            "torch",
            "torch.utils.checkpoint",
            "torch._prims.rng_prims",
            "torch._functorch.aot_autograd",
            "torch._dynamo.convert_frame",
        ),
        "fork_rng, checkpointing and compiling make other threads repeat random numbers, and spoil gradients.",
    ),
    Shim(
        "torch.first_import",
        ("importlib",),  # in place before torch itself is imported
        "Threads that first import parts of torch together get a deadlock error or a half-initialised module.",
    ),
    Shim(
        "torch.fx_trace",
        ("torch", "torch.fx.experimental.proxy_tensor", "torch._dynamo.convert_frame", "transformers.utils.fx"),
        "symbolic_trace and make_fx replace Module.__call__ for every thread, which breaks their forwards.",
        releases={"transformers.utils.fx": "-5.0"},
    ),
    Shim(
        "torch.export",
        (
            "torch",
            "torch.export._trace",
            "torch._export.serde.serialize",
            "torch._functorch.aot_autograd",
            "torch._inductor",
            "torch.onnx",
        ),
        "Exports and loads of exported programs keep their state in globals, and break when they overlap.",
        "https://github.com/pytorch/pytorch/issues/195099",
    ),
    Shim(
        "torch.jit",
        ("torch",),
        "Overlapping jit.trace calls share one module map, and record each other's submodules wrongly.",
    ),
    Shim(
        "torch.compiler_stance",
        ("torch._dynamo",),
        "A set_stance block changes how every thread's compiled functions run, and overlapping blocks leave it on.",
    ),
    Shim(
        "torch.config_patch",
        ("torch",),
        "A config.patch block changes the compiler's settings for every thread, and overlapping blocks leave them on.",
    ),
    Shim(
        "torch.dispatch_flags",
        ("torch",),
        "One thread's dispatch mode makes others' compiled functions run uncompiled, and crossed modes leave it so.",
    ),
    Shim(
        "torch.fake_context",
        ("torch",),
        "An op on meta or fake tensors replaces the `torch.library.get_ctx()` of other threads' fake kernels.",
    ),
    Shim(
        "torch.profiler",
        ("torch",),
        "Profiles that overlap, or that another thread stops, lose their events or crash the process.",
    ),
    Shim(
        "torch.sparse_checks",
        ("torch",),
        "torch.load checks another thread's sparse tensors, so a sound file is refused and a damaged one accepted.",
    ),
    Shim(
        "torch.compile_on_threads",
        ("torch._dynamo.eval_frame",),
        "Where torch was built for another patch release of 3.14t, compiled functions segfault on worker threads.",
    ),
)
