from ftsafe.core.shim import Shim

SHIMS: tuple[Shim, ...] = (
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
        "torch.backend_flags",
        ("torch",),
        "Overlapping sdpa_kernel, cudnn.flags or detect_anomaly blocks get each other's setting and leave it on.",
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
        "torch.first_import",
        ("importlib",),  # in place before torch itself is imported
        "Threads that first import parts of torch together get a deadlock error or a half-initialised module.",
    ),
    Shim(
        "triton.autotuner",
        ("triton.runtime.autotuner",),
        "An autotuned kernel called from two threads tunes with the other call's arguments, or raises TypeError.",
    ),
    Shim(
        "diffusers.attention_backend",
        ("diffusers.models.attention_dispatch",),
        "Other threads get an attention_backend block's backend, and overlapping blocks leave it on.",
    ),
    Shim(
        "accelerate.accumulation",
        ("accelerate.accelerator",),
        "Accelerators in two threads silently share one gradient-accumulation state; this warns once.",
    ),
)
