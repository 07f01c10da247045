"""What is known of accelerate's hooks, for `_models.facts`."""

from typing import Any

from ftsafe._models import facts
from ftsafe._models.scan import hook_stores


def _hooks_on(module: Any) -> list[Any]:
    hooks = [hook] if (hook := vars(module).get("_hf_hook")) is not None else []
    for each in hooks:  # grows by the parts of each SequentialHook
        hooks += getattr(each, "hooks", ())
    return hooks


def _writes(hook: Any) -> bool:
    if type(hook).__name__ == "AlignDevicesHook":
        return bool(hook.offload)
    is_named_so = any(word in type(hook).__name__ for word in ("Offload", "Casting"))
    return is_named_so or hook_stores(hook, "pre_forward", "new_forward", "post_forward")


facts.hook_finders.append(_hooks_on)
facts.hook_writes.append(_writes)
# cpu_offload_with_hook: calling this module moves the one before it off the device.
facts.moved_by_hook.append(lambda hook: getattr(getattr(hook, "prev_module_hook", None), "model", None))
facts.not_parts.add("Accelerator")
facts.shared_by_replicas.add("Accelerator")
