"""A load of a custom pipeline imports a file that another thread's load is still copying."""

from inspect import signature

from diffusers.utils import dynamic_modules_utils as loader

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._remote_code import check_remote_code


def scenario(trial: Trial) -> None:
    load = loader.get_class_from_dynamic_module
    trust = dict.fromkeys({"trust_remote_code"} & set(signature(load).parameters), True)
    check_remote_code(trial, loader, lambda folder: load(folder, "custom_code.py", class_name="Custom", **trust))
