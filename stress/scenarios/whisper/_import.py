"""Puts the stand-in where the shims look for openai-whisper."""

import shutil
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def import_stand_in(folder: Path) -> Any:
    (package := folder / "whisper").mkdir()
    (package / "__init__.py").touch()
    shutil.copy(Path(__file__).with_name("_stand_in.py"), package / "model.py")
    sys.path.insert(0, str(folder))
    return import_module("whisper.model")
