"""is_torch_mlu_available() shows its switch to every thread. A stand-in plays torch_mlu."""

import os
import sys
from importlib import invalidate_caches
from types import SimpleNamespace

import torch
from transformers.utils import import_utils

from ftsafe.stress import Trial

SWITCH = "PYTORCH_CNDEV_BASED_MLU_CHECK"


def scenario(trial: Trial) -> None:
    (trial.folder / "torch_mlu.py").write_text("__version__ = '1.0'")
    (trial.folder / "torch_mlu-1.0.dist-info").mkdir()
    (trial.folder / "torch_mlu-1.0.dist-info" / "METADATA").write_text("Name: torch_mlu\nVersion: 1.0")
    sys.path.append(str(trial.folder))
    invalidate_caches()

    def is_available() -> bool:
        trial.interject(lambda: trial.expect(SWITCH not in os.environ, "a bystander's environment was changed"))
        return os.getenv(SWITCH) == "1"

    torch.mlu = SimpleNamespace(is_available=is_available)
    import_utils.is_torch_mlu_available.cache_clear()
    trial.expect(import_utils.is_torch_mlu_available(), "torch_mlu did not see the switch")
