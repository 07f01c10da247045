"""Put `empty_cache` through the copy gate, for every accelerator that this torch can drive.

Nothing is probed here, since asking whether a GPU is present can initialise the driver. The gate turns itself on.
"""

from collections.abc import Callable
from types import ModuleType

from ftsafe._devices.copy_gate import empty_cache_safely
from ftsafe._patching.patch import Function, Patch
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._torch import names
from ftsafe._torch.copies import built_accelerators


def apply(torch: ModuleType, patch: Patch) -> None:
    for device_type in built_accelerators():
        patch.redirect(getattr(torch, device_type), "empty_cache", _alone_on(lambda kind=device_type: kind))  # type: ignore[misc]

    if hasattr(torch.accelerator, "empty_cache"):
        current_type = _alone_on(lambda: getattr(torch.accelerator.current_accelerator(), "type", "cpu"))
        patch.redirect(torch.accelerator, "empty_cache", current_type)

    def gate_plug_in(device_type: str) -> None:
        backend = getattr(torch, device_type)
        if hasattr(backend, "empty_cache"):  # the backend may be a module, a class or an instance
            gated = _alone_on(lambda: device_type)(backend.empty_cache)
            patch.set(backend, "empty_cache", staticmethod(gated) if isinstance(backend, type) else gated)

    def then_gate(register: Function) -> Function:
        def register_device_module(device_type: str, *args: object, **kwargs: object) -> None:
            register(device_type, *args, **kwargs)
            try:
                gate_plug_in(torch.device(device_type).type)
            except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                pass_on_interruption(error)
                patch.fall_short(f"{device_type} is not gated: {error}")

        return register_device_module

    patch.redirect(torch, names.REGISTER_BACKEND, then_gate)
    if hasattr(torch, plug_in := names.find(names.PLUG_IN_BACKEND_NAME)()):
        gate_plug_in(plug_in)


def _alone_on(device_type: Callable[[], str]) -> Callable[[Function], Function]:
    def decorate(stock: Function) -> Function:
        def empty_cache(*args: object, **kwargs: object) -> None:
            empty_cache_safely(device_type(), lambda: stock(*args, **kwargs))

        return empty_cache

    return decorate
