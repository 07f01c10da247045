"""Threads that offload into one folder lose keys from index.json, and a reader finds half a file."""

import json
import threading
from collections.abc import Iterator
from typing import Any

from accelerate.utils import save_offload_index

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    path = trial.folder / "index.json"
    others: list[threading.Thread] = []

    def save(name: str, entry: Any) -> None:
        save_offload_index({name: entry}, trial.folder)

    def read_and_save() -> None:
        trial.expect("first" in json.loads(path.read_text()), "the reader missed a key")
        save("third", {})

    class Interrupting(list[int]):
        """json asks for these items while it is writing the file."""

        def __iter__(self) -> Iterator[int]:
            others.append(trial.interject(read_and_save))
            return super().__iter__()

    save("first", {})
    save("second", {"shape": Interrupting([4])})
    others[0].join()
    trial.expect(json.loads(path.read_text()).keys() == {"first", "second", "third"}, "a key was lost")
    trial.expect([entry.name for entry in trial.folder.iterdir()] == [path.name], "a file was left behind")
