"""A decode's cache gets the keys of a request that is detecting its language. A stand-in plays openai-whisper."""

import shutil
import sys
from importlib import import_module
from pathlib import Path

from ftsafe.stress import Trial

SHIMS = ["whisper.cache_hooks", "torch.settings", "torch.hooks_in_forward"]


def scenario(trial: Trial) -> None:
    (package := trial.folder / "whisper").mkdir()
    (package / "__init__.py").touch()
    shutil.copy(Path(__file__).with_name("_stand_in.py"), package / "model.py")
    sys.path.insert(0, str(trial.folder))
    model, cache = import_module("whisper.model").Whisper(), list[str]()
    with trial.beside(lambda: model.install_kv_cache_hooks(cache), lambda: model.key("own")):
        model.key("another's")
    trial.expect_equal(cache, ["own"], "the cache has another request's keys, or lacks its own")
