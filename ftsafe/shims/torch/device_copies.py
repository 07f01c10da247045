"""Put copies and `empty_cache` through the device gate, for every accelerator that this torch can drive.

Nothing is probed: asking whether a GPU is present can initialise the driver, and a kernel on an unused
dispatch key costs nothing.
"""

from collections.abc import Callable
from types import ModuleType

from ftsafe._devices.copy_gate import gate_copies, run_alone
from ftsafe._errors import ShimError
from ftsafe._patching.patch import Function, Patch


def apply(torch: ModuleType, patch: Patch) -> None:
    if not hasattr(torch.library, "get_kernel"):
        raise ShimError("the device gate needs torch.library.get_kernel, from torch 2.9")

    built = {
        "cuda": torch.backends.cuda.is_built(),
        "xpu": torch.xpu._is_compiled(),
        "mps": torch.backends.mps.is_built(),
    }
    for device_type in filter(built.get, built):
        gate_copies(device_type)
        patch.redirect(getattr(torch, device_type), "empty_cache", _alone_on(lambda kind=device_type: kind))  # type: ignore[misc]

    if hasattr(torch.accelerator, "empty_cache"):
        current_type = _alone_on(lambda: getattr(torch.accelerator.current_accelerator(), "type", "cpu"))
        patch.redirect(torch.accelerator, "empty_cache", current_type)

    def gate_plug_in(device_type: str) -> None:
        gate_copies(device_type)
        backend = getattr(torch, device_type)
        if hasattr(backend, "empty_cache"):  # the backend may be a module, a class or an instance
            gated = _alone_on(lambda: device_type)(backend.empty_cache)
            patch.set(backend, "empty_cache", staticmethod(gated) if isinstance(backend, type) else gated)

    def then_gate(register: Function) -> Function:
        def register_device_module(device_type: str, module: object) -> None:
            register(device_type, module)
            try:
                gate_plug_in(torch.device(device_type).type)
            except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                patch.fall_short(f"{device_type} is not gated: {error}")

        return register_device_module

    patch.redirect(torch, "_register_device_module", then_gate)
    if hasattr(torch, plug_in := torch._C._get_privateuse1_backend_name()):
        gate_plug_in(plug_in)


def _alone_on(device_type: Callable[[], str]) -> Callable[[Function], Function]:
    def decorate(stock: Function) -> Function:
        def empty_cache(*args: object, **kwargs: object) -> None:
            run_alone(device_type(), lambda: stock(*args, **kwargs))

        return empty_cache

    return decorate
