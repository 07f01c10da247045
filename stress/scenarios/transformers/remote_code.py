"""A load with trust_remote_code imports a file that another thread's load is still copying."""

from transformers import dynamic_module_utils as loader

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._remote_code import check_remote_code


def scenario(trial: Trial) -> None:
    check_remote_code(trial, loader, lambda folder: loader.get_class_from_dynamic_module("custom_code.Custom", folder))
