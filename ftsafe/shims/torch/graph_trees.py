"""No two threads share the buffers of a `mode="reduce-overhead"` function.

A thread that torch gives tree managers records graphs of its own. Any other runs the same compiled code without them.
"""

from types import ModuleType

from ftsafe._patching.patch import Patch
from ftsafe._torch.graph_trees import GraphTrees


def apply(module: ModuleType, patch: Patch) -> None:
    trees = GraphTrees(module)
    trees.record_by_thread(patch)
    trees.count_steps_by_thread(patch)
