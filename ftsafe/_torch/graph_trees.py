"""inductor's CUDA graph trees, which are behind `mode="reduce-overhead"`, kept apart by thread.

A tree's manager assumes one caller: it has one set of buffers, and takes each new call of a compiled function as
leave to reuse the last call's outputs. torch keeps the managers in state that belongs to a thread and follows its
`backward()` to autograd's thread. Up to 2.12 only the thread that imported them has any.
"""

import logging
import weakref
from functools import cache
from types import ModuleType
from typing import Any

import torch

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._process.interrupts import pass_on_interruption, suppress
from ftsafe._sync.request import lookup
from ftsafe._torch.eager import never_compiled
from ftsafe._torch.rng_devices import DEVICE_GENERATORS

_MANAGERS = "tree_manager_containers"


_left_behind: list[Any] = []
"""The managers of threads that have ended. A replay's outputs do not own their memory: the manager's pool does."""


class _Caller:
    """One thread's count of steps."""

    def __init__(self) -> None:
        self.generation = 0
        self.mark_step_counter = 0
        self.containers: dict[int, Any] = {}
        """torch's own, by device."""

    def __del__(self, left_behind: list[Any] = _left_behind) -> None:
        left_behind += [each.tree_manager for each in self.containers.values() if each.tree_manager is not None]


def free_unused_graphs() -> None:
    """Let go of those that were left behind, once none of their outputs is alive."""
    for manager in _left_behind.copy():
        if (node := manager.current_node) is None or not any(True for _ in node.path_live_weakrefs()):
            with suppress(ValueError):
                _left_behind.remove(manager)


class GraphTrees:
    def __init__(self, trees: ModuleType) -> None:
        expect(trees, "get_container", "get_obj", "local", _MANAGERS)
        expect(trees, "cudagraphify_impl", "cudagraphify", "align_inputs_from_check_idxs")
        expect(trees, "mark_step_begin", "MarkStepBox", "mark_step_counter")
        expect(trees.CUDAGraphTreeManager, "get_curr_generation", "MarkStepBox", "GenerationTracker", "generation")
        tracker = trees.GenerationTracker
        self._tracker_class = tracker if isinstance(tracker, type) else type(tracker)  # it varies by version
        expect(self._tracker_class, "clear", "generation")
        self._trees = trees

    def count_steps_by_thread(self, patch: Patch) -> None:
        """Otherwise a call on any thread frees what another's has computed before a graph break."""
        trees, tracker, find_caller = self._trees, self._trees.GenerationTracker, self._caller

        class Generation(int):
            """dynamo says `generation += 1` in several places, which differ by version. This sees them all."""

            @never_compiled
            def __iadd__(self, step: int) -> "Generation":
                has_managers = torch._C._is_key_in_tls(_MANAGERS) or hasattr(trees.local, _MANAGERS)
                if has_managers and (caller := find_caller()) is not None:
                    caller.generation += step
                return Generation(int(self) + step)

        class Steps:
            def __getattr__(self, name: str) -> Any:
                return getattr(find_caller() or _Caller(), name)

            def __setattr__(self, name: str, value: object) -> None:
                setattr(find_caller() or _Caller(), name, value)

        def then_watch(clear: Function) -> Function:
            def clear_and_watch(*args: Any, **kwargs: Any) -> None:
                clear(*args, **kwargs)
                tracker.generation = Generation(tracker.generation)

            return clear_and_watch

        patch.on_undo(lambda: setattr(tracker, "generation", int(tracker.generation)))
        tracker.generation = Generation(tracker.generation)
        patch.wrap(self._tracker_class, "clear", then_watch)
        patch.set(trees, "GenerationTracker", Steps())
        patch.set(trees, "MarkStepBox", Steps())

    def record_by_thread(self, patch: Patch) -> None:
        def after_freeing(empty_cache: Function) -> Function:
            def free_and_empty(*args: Any, **kwargs: Any) -> Any:
                free_unused_graphs()
                return empty_cache(*args, **kwargs)

            return free_and_empty

        def leaving_behind(finalize: Function) -> Function:
            def finalize_later(container: Any) -> None:
                """Its last function has gone, as it does with the thread that had it."""
                _left_behind.extend(filter(None, [container.tree_manager]))
                finalize(container)
                free_unused_graphs()

            return finalize_later

        patch.redirect(self._trees, "cudagraphify_impl", self._by_thread)
        patch.wrap(self._trees.TreeManagerContainer, "_finalize_tree_manager", leaving_behind)
        patch.redirect(torch.cuda, "empty_cache", after_freeing)

    def _by_thread(self, stock: Function) -> Function:
        def cudagraphify(model: Function, examples: list[Any], *args: Any, **options: Any) -> Function:
            graphed: weakref.WeakKeyDictionary[_Caller, Function] = weakref.WeakKeyDictionary()
            # All that `stock` reads of them is where the ints are, and the tensors must not be kept alive.
            outline = [each if isinstance(each, int) else None for each in examples]

            def run(inputs: list[Any]) -> Any:
                if (caller := self._caller()) is None:
                    _say_why_it_is_slower()
                    return self._without_graph(model, inputs, options)
                if lookup(DEVICE_GENERATORS) is not None:  # a graph would draw from the shared generator
                    if not options.get("is_inference"):
                        self._trees.get_manager(options["device_index"])  # compiling the backward may look for it
                    return self._without_graph(model, inputs, options)
                if (function := graphed.get(caller)) is None:
                    free_unused_graphs()
                    caller.containers[options["device_index"]] = self._trees.get_container(options["device_index"])
                    function = graphed[caller] = stock(model, outline, *args, **options)
                return function(inputs)

            return run

        return cudagraphify

    def _without_graph(self, model: Function, inputs: list[Any], options: dict[str, Any]) -> Any:
        """Compiled kernels assume aligned inputs, which the graph's own buffers would have been."""
        tensors = [position for position, each in enumerate(inputs) if isinstance(each, torch.Tensor)]
        mutated = set(options.get("mutated_input_idxs", ()))
        return self._trees.align_inputs_from_check_idxs(model, tensors, mutated)(inputs)

    def _caller(self) -> _Caller | None:
        """Return None on a thread that cannot have managers."""
        try:
            managers = self._trees.get_obj(self._trees.local, _MANAGERS)
        except (AssertionError, RuntimeError) as error:
            pass_on_interruption(error)
            return None
        # Beside the managers, which torch looks up by device, it goes where they go and is reset when they are.
        caller: _Caller = managers.get(_Caller) or managers.setdefault(_Caller, _Caller())
        return caller


@cache
def _say_why_it_is_slower() -> None:
    logging.getLogger("ftsafe").warning(
        "This torch keeps the CUDA graphs of mode='reduce-overhead' for the first thread that compiles, so other "
        "threads run the compiled code without them. Make the first call on the thread that should have them."
    )
