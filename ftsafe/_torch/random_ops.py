"""Which of torch's ops draw random numbers, and how each is told where from."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

PRIVATE_KEY_NAME = "CustomRNGKeyId"
PRIVATE_KEY = torch._C._parse_dispatch_key(PRIVATE_KEY_NAME)
"""Marks one call as drawing privately. It lies below autograd and dispatch modes, just above the device's kernel."""

has_kernel: Callable[[str, str], bool] = torch._C._dispatch_has_kernel_for_dispatch_key

Arguments = tuple[Any, ...]

_COMPOSITES = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


class RandomOp:
    def __init__(self, name: str, operator: Any) -> None:
        self.name = name
        self.operator = operator
        self.redispatch = operator._handle.redispatch_boxed
        self._parameters = operator._schema.arguments
        self._positions = {parameter.name: position for position, parameter in enumerate(self._parameters)}
        self.generator = next((each.name for each in self._parameters if "Generator" in str(each.type)), None)
        """The name of that parameter, if there is one."""
        is_attention = "attention" in name and "backward" not in name and "dropout_p" in self._positions
        is_composite = any(has_kernel(name, key) for key in _COMPOSITES) and not has_kernel(name, "CUDA")
        may_draw = self.generator is not None or is_attention or name == "aten::native_dropout"
        self.draws_itself = may_draw and not is_composite and not name.endswith(("_for_cpu", "_for_mps"))
        """Whether its CUDA kernel reads a generator. Other ops reach one that does through the dispatcher."""
        self.keeps_dropout_state = "dropout_state" in self._positions
        """cuDNN's RNN, which has one stream of its own for the whole process."""
        self._switches = [each for each in ("dropout_p", "dropout", "train") if each in self._positions]

    def argument(self, name: str, args: Arguments, kwargs: dict[str, Any]) -> Any:
        position = self._positions[name]
        return args[position] if position < len(args) else kwargs.get(name, self._parameters[position].default_value)

    def draws(self, args: Arguments, kwargs: dict[str, Any]) -> bool:
        """Return False for a call whose dropout is switched off."""
        return all(self.argument(name, args, kwargs) != 0 for name in self._switches)

    def uses(self, default: Any, args: Arguments, kwargs: dict[str, Any]) -> bool:
        """`random_split` and others pass the default generator by name."""
        given = None if self.generator is None else self.argument(self.generator, args, kwargs)
        return given is None or bool(given._cdata == default._cdata)

    def given(self, generator: Any, args: Arguments, kwargs: dict[str, Any]) -> tuple[Arguments, dict[str, Any]]:
        assert self.generator is not None
        position = self._positions[self.generator]
        if self._parameters[position].kwarg_only:
            return args, {**kwargs, self.generator: generator}
        # torch leaves out trailing arguments that have their default.
        defaults = (parameter.default_value for parameter in self._parameters[len(args) : position])
        return (*args[:position], *defaults, generator, *args[position + 1 :]), kwargs


def random_ops() -> Iterator[RandomOp]:
    """Yield the ops that take a generator, and the other random ones that autograd does not take apart."""
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        if namespace != "aten":
            continue
        name, _, overload = rest.partition(".")
        is_random = torch.Tag.nondeterministic_seeded in torch._C._get_operation_overload(f"aten::{name}", overload)[2]
        takes_generator = "Generator" in str(torch._C._get_schema(f"aten::{name}", overload))
        if takes_generator or (is_random and not has_kernel(qualified, "CompositeImplicitAutograd")):
            yield RandomOp(qualified, getattr(getattr(torch.ops.aten, name), overload or "default"))
