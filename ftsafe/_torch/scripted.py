"""TorchScript modules, whose attributes and code are in C++."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._torch import names

_SCRIPTED = getattr(getattr(torch, "jit", None), "ScriptModule", ())


def is_scripted(kind: Any) -> bool:
    return issubclass(kind, _SCRIPTED)


def ignore_when_scripting(name: str) -> None:
    """Have `torch.jit.script` pass over an attribute of any module."""
    ignored = getattr(sys.modules.get(names.SCRIPTING), "ignored_attributes", None)
    if isinstance(ignored, list) and name not in ignored:
        ignored.append(name)


def attributes_stored_by(module: Any) -> set[str]:
    """Return the attributes that a scripted module's `forward` may assign, or change in place."""
    try:
        graph = module.inlined_graph
    except (AttributeError, RuntimeError) as error:  # a container, with no forward
        pass_on_interruption(error)
        return set()
    found = set()
    for node in _nodes_in(graph):
        if node.kind() == "prim::SetAttr":
            found.add(node.s("name"))
        for value in _aliased_inputs(node, written=True):
            found.update(_attributes_behind(value, set()))
    return found


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _aliased_inputs(node: Any, *, written: bool) -> list[Any]:
    if "(" not in (schema := node.schema())[1:]:  # "(no schema)"
        return []
    notes = [argument.alias_info for argument in torch._C.parse_schema(schema).arguments]
    return [value for value, note in zip(node.inputs(), notes, strict=False) if note and (note.is_write or not written)]


def _attributes_behind(value: Any, seen: set[int]) -> Iterator[str]:
    if value.unique() in seen:
        return
    seen.add(value.unique())
    node = value.node()
    if node.kind() == "prim::GetAttr":
        yield node.s("name")
        return
    sources = _aliased_inputs(node, written=False)
    if node.kind() == "prim::If":
        sources = [list(block.outputs())[value.offset()] for block in node.blocks()]
    elif node.kind() in ("prim::unchecked_cast", "prim::data", "prim::TupleIndex", "prim::TupleUnpack"):
        sources = list(node.inputs())
    for source in sources:
        yield from _attributes_behind(source, seen)


def copy_over_same_weights(module: Any) -> Any:
    with torch.no_grad():
        twin = copy.deepcopy(module)
    for mine, theirs in zip(twin.parameters(), module.parameters(), strict=True):
        mine.data = theirs.data
        mine.requires_grad_(theirs.requires_grad)
    return twin
