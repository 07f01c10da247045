from ftsafe.core.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "torch.fx_trace",
        ("torch", "torch.fx.experimental.proxy_tensor", "torch._dynamo.convert_frame", "transformers.utils.fx"),
        "symbolic_trace and make_fx replace Module.__call__ for every thread, which breaks their forwards.",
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
        "torch.compile_on_threads",
        ("torch._dynamo.eval_frame",),
        "Where torch was built for another patch release of 3.14t, compiled functions segfault on worker threads.",
    ),
)
