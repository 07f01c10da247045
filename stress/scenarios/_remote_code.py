"""The oracle for loads of custom code."""

import shutil
from collections.abc import Callable
from pathlib import Path
from threading import Event, Thread
from types import ModuleType
from typing import Any
from unittest import mock

from ftsafe.stress import Trial
from ftsafe.stress.trial import PATIENCE


def check_remote_code(trial: Trial, module: ModuleType, load: Callable[[str], Any]) -> None:
    """A second load decides to copy the file too, and empties it just as the first is about to import it."""
    (source := trial.folder / "custom").mkdir()
    (source / "custom_code.py").write_text("class Custom:\n    width = 7\n")
    copy_file, others = shutil.copyfile, list[Thread]()
    is_empty, has_imported = Event(), Event()

    def check() -> None:
        trial.expect(load(str(source)).width == 7, "a load got the wrong class")

    def copy_slowly(origin: Any, target: Any, **options: Any) -> Any:
        if is_first := not others:
            others.append(Thread())
            others[0] = trial.interject(check)
        else:
            is_empty.wait(2 * PATIENCE)  # the first load copies the file meanwhile
            Path(target).write_text("")
            has_imported.wait(2 * PATIENCE)
        copied = copy_file(origin, target, **options)
        if is_first:
            is_empty.set()
            others[0].join(PATIENCE)
        return copied

    cache = str(trial.folder / "modules")
    with mock.patch.object(module, "HF_MODULES_CACHE", cache), mock.patch.object(shutil, "copyfile", copy_slowly):
        trial.attempt(check)
        has_imported.set()
        others[0].join()
