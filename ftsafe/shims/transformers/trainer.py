"""A Trainer's entry points see the accelerate state that it was built with: see accelerate's `_owners`.

Only `accelerate.state` records that state, so this does nothing for it without that shim.
"""

from types import FunctionType, ModuleType
from typing import Any

from ftsafe._errors import warn
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._patching.subclasses import wrap_in_subclasses
from ftsafe.shims.accelerate._owners import built_for, own_state

# Not the steps inside these, which programs compile.
_ENTRY_POINTS = {"train", "evaluate", "predict", "evaluation_loop", "prediction_loop"}
_ENTRY_POINTS |= {"save_model", "save_state", "_save_checkpoint", "push_to_hub"}
_ENTRY_POINTS |= {"get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"}
_BUILDER = "create_accelerator_and_postprocess"


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module.Trainer, _BUILDER, "Accelerator", "accelerator")

    def choose(kind: type, name: str, method: FunctionType) -> Function | None:
        if not issubclass(kind, module.Trainer):  # a mixin, such as torch's Module, serves other classes too
            return None
        if name == _BUILDER:
            return _on_its_arguments_state(method)
        return _with_own_state(method) if name in _ENTRY_POINTS else None

    wrap_in_subclasses(patch, module.Trainer, choose, leave_out=[object])
    patch.wrap(module.Trainer, "hyperparameter_search", _one_trial_at_a_time)


def _on_its_arguments_state(method: Function) -> Function:
    def build(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with built_for(getattr(trainer, "args", None)):
            return method(trainer, *args, **kwargs)

    return build


def _with_own_state(method: Function) -> Function:
    def call(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with own_state(getattr(trainer, "accelerator", None), trainer):
            return method(trainer, *args, **kwargs)

    return call


def _one_trial_at_a_time(search: Function) -> Function:
    def hyperparameter_search(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("n_jobs", 1) != 1:
            warn(
                "Trainer.hyperparameter_search(n_jobs=...) would run all trials on one Trainer and one model, so they "
                "run one at a time. For parallel trials, build a Trainer in each call of an Optuna objective."
            )
            kwargs["n_jobs"] = 1
        return search(*args, **kwargs)

    return hyperparameter_search
