"""The device's ops. Each runs the CPU's kernel on the same memory, when its stream gets to it."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ftsafe.stress.simulated_device import backend
from ftsafe.stress.simulated_device.generator import DEFAULTS, recognised
from ftsafe.stress.simulated_device.memory import block_of, is_on_device, on_device, on_host
from ftsafe.stress.simulated_device.queues import QUEUES, Queue, this_thread
from ftsafe.stress.simulated_device.streams import index_of

_KEY = "PrivateUse1"
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_libraries: list[Any] = []


def register() -> None:
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([aten, everything])
    aten.impl("empty.memory_format", partial(_allocate, torch.empty), _KEY)
    aten.impl("empty_strided", partial(_allocate, torch.empty_strided), _KEY)
    aten.impl("_copy_from", _copy, _KEY)
    aten.impl("record_stream", _record_stream, _KEY)
    aten.impl("native_dropout", _native_dropout, _KEY)
    aten.impl("_fused_dropout", _fused_dropout, _KEY)
    aten.impl("_masked_scale", lambda tensor, mask, scale: tensor * mask * scale, _KEY)
    aten.impl("_scaled_dot_product_efficient_attention", _attention, _KEY)
    for name in _VIEWS:  # these touch no data, so the CPU's kernels serve
        aten.impl(name, torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed, _KEY, with_keyset=True)
    everything.fallback(_any_op, _KEY)


def _allocate(factory: Any, *shape: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    layout = {"memory_format": order} if (order := options.get("memory_format")) else {}
    blank = factory(*shape, dtype=dtype, device="cpu", **layout)
    blank.untyped_storage().fill_(0)  # so that a result which is read too early is wrong every time
    return on_device(blank, index_of(device))


def _record_stream(tensor: Any, stream: Any) -> None:
    if (block := block_of(tensor)) is not None:
        block.recorded_on.add(QUEUES[stream.device_index][stream.stream_id])


def _copy(source: Any, target: Any, non_blocking: bool = False) -> Any:
    ends = [end for end in (source, target) if is_on_device(end)]
    queue = _queue_for(ends)
    to, data = on_host(target), on_host(source)
    with backend.copy_in_flight() as is_spoiled:
        if source.device != target.device and (not non_blocking or len(ends) == 2):
            for end in ends:
                this_thread.queues[end.device.index].synchronize()
            to.copy_(data)
        else:
            if queue.defers and not is_on_device(source):
                data = data.clone()  # pageable memory is staged before the call returns
            _note_use(ends, queue)
            queue.launch(lambda: to.copy_(data))
    if is_spoiled.is_set():
        queue.launch(to.zero_)
    return target


def _any_op(operator: Any, *args: Any, **kwargs: Any) -> Any:
    names, written, generator_name, needs_values = _traits(operator)
    named = dict(zip(names, args, strict=False)) | kwargs
    for name, value in named.items():
        # A number given for a tensor arrives as a number, and only some ops take it back as one.
        if names[name] == "Tensor" and isinstance(value, bool | int | float | complex):
            named[name] = torch.tensor(value, device="cpu")
    if operator is torch.ops.aten.index.Tensor or operator is torch.ops.aten.index.Tensor_out:
        needs_values = any(index is not None and index.dtype == torch.bool for index in named["indices"])
    return _launch(operator, named, written, generator_name, needs_values)


@cache
def _traits(operator: Any) -> tuple[dict[str, str], list[str], str | None, bool]:
    schema = operator._schema
    names = {argument.name: str(argument.type) for argument in schema.arguments}
    written = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    generator_name = next((name for name, kind in names.items() if "Generator" in kind), None)
    reads_back = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    return names, written, generator_name, bool(reads_back)


def _launch(
    function: Callable[..., Any],
    named: dict[str, Any],
    written: list[str],
    generator_name: str | None,
    needs_values: bool = False,
) -> Any:
    operands = [leaf for leaf in tree_leaves(named) if is_on_device(leaf)]
    queue = _queue_for(operands, named.get("device"))
    if named.get("device") is not None:
        named["device"] = torch.device("cpu")
    if needs_values:
        queue.synchronize()
    if generator_name is not None:
        function = _drawing(function, generator_name, named.pop(generator_name, None), queue)
    originals = {}

    def to_host(tensor: Any) -> Any:
        twin = on_host(tensor)
        if not twin.numel():  # an `out=` that the op will resize
            twin = torch.empty(twin.shape, dtype=twin.dtype, device="cpu")
        originals[id(twin)] = tensor
        return twin

    def to_device(twin: Any) -> Any:
        original = originals.get(id(twin))
        if original is not None and original.shape == twin.shape:
            return original
        return on_device(twin, queue.device, original)

    on_cpu = tree_map_only(torch.Tensor, to_host, named)
    if queue.defers and not needs_values:
        _note_use(operands, queue)
        results = _defer(function, on_cpu, written, queue)
    else:
        results = function(**on_cpu)
    return tree_map_only(torch.Tensor, to_device, results)


def _defer(function: Callable[..., Any], named: dict[str, Any], written: list[str], queue: Queue) -> Any:
    """Queue the op, and return tensors for its results. A rehearsal on whatever the inputs hold gives their shapes."""
    real = {}

    def copied(tensor: Any) -> Any:
        real[id(copy := tensor.clone())] = tensor
        return copy

    def reserved(result: Any) -> Any:
        if id(result) not in real:
            return torch.zeros_like(result)
        target = real[id(result)]
        return target if target.shape == result.shape else target.resize_(result.shape).zero_()

    rehearsal = named | tree_map_only(torch.Tensor, copied, {name: named[name] for name in written})
    try:
        results = tree_map_only(torch.Tensor, reserved, function(**rehearsal))
    except (RuntimeError, IndexError):  # it may be the values that it objects to
        queue.synchronize()
        return function(**named)

    def run() -> None:
        for target, value in zip(tree_leaves(results), tree_leaves(function(**named)), strict=True):
            if torch.is_tensor(target) and target is not value:
                target.copy_(value)

    queue.enqueue(run)
    return results


def _drawing(function: Callable[..., Any], name: str, given: Any, queue: Queue) -> Callable[..., Any]:
    generator = DEFAULTS[queue.device] if given is None else recognised(given)
    backend.during_draw()
    host_generator = generator.state.reserve(queue)
    return lambda **named: function(**named, **{name: host_generator()})


def _queue_for(operands: list[Any], device: Any = None) -> Queue:
    index = operands[0].device.index if operands else index_of(device)
    # On CUDA, autograd's thread switches to the forward's stream. The first gradient was allocated there.
    backward_pass = torch._C._current_graph_task_id()
    if backward_pass not in (-1, this_thread.backward_pass) and operands and (block := block_of(operands[0])):
        this_thread.backward_pass = backward_pass
        if _is_autograds_thread():
            this_thread.queues[index] = block.queue
    queue: Queue = this_thread.queues[index]
    return queue


def _is_autograds_thread() -> bool:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code.co_name == "_engine_run_backward":
            return False
    return True


def _note_use(operands: list[Any], queue: Queue) -> None:
    if queue.is_busy:
        for block in filter(None, map(block_of, operands)):
            block.used_on.add(queue)


def _drop(tensor: Any, keep: float, mask_dtype: Any, generator: Any) -> tuple[Any, Any]:
    mask = torch.empty_like(tensor).bernoulli_(keep, generator=generator)
    return tensor * mask * (1 / keep if keep else 0), mask.to(mask_dtype)


def _fused_dropout(tensor: Any, keep: float, generator: Any = None) -> Any:
    named = {"tensor": tensor, "keep": keep, "mask_dtype": torch.uint8, "generator": generator}
    return _launch(_drop, named, [], "generator")


def _native_dropout(tensor: Any, p: float, train: bool | None) -> Any:
    """Like CUDA's, it goes to the default generator without passing the dispatcher."""
    if train is False:
        return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
    return _launch(_drop, {"tensor": tensor, "keep": 1 - p, "mask_dtype": torch.bool}, [], "generator")


def _attention(query: Any, key: Any, value: Any, bias: Any, _: bool, dropout_p: float = 0.0, **options: Any) -> Any:
    """Forward only. Like CUDA's fused kernels, it cannot be given a generator."""

    def attend(query: Any, key: Any, value: Any, bias: Any, generator: Any = None) -> Any:
        scores = query @ key.mT * (options.get("scale") or query.size(-1) ** -0.5)
        weights = (scores if bias is None else scores + bias).softmax(-1)
        if dropout_p:
            weights = _drop(weights, 1 - dropout_p, torch.bool, generator)[0]
        unused = torch.zeros((), dtype=torch.int64, device="cpu")
        return weights @ value, scores.logsumexp(-1), unused, unused.clone()

    named = {"query": query, "key": key, "value": value, "bias": bias}
    return _launch(attend, named, [], "generator" if dropout_p else None)
