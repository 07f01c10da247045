"""Each folder in checkpoints/ holds STATE, as `save_sharded` wrote it at the commit in the folder's name."""

import shutil
from pathlib import Path

import pytest
import torch

import ftsafe
from ftsafe.stress.trial import identical
from support import printed

EMBED = torch.arange(12.0).view(3, 4)
STATE = {"embed": EMBED, "half": torch.arange(5, dtype=torch.bfloat16), "steps": torch.tensor(7), "head": EMBED}


@pytest.mark.every_stack
@pytest.mark.parametrize("size", [48, "1GB"])
@pytest.mark.parametrize("stored", sorted(Path(__file__).with_name("checkpoints").iterdir()), ids=lambda p: p.name)
def test_a_stored_checkpoint_opens_whole_and_can_be_saved_over(tmp_path, stored, size):
    exec(printed("loading", "def read_checkpoint"), manual := {})
    folder = shutil.copytree(stored, tmp_path / "model")
    assert identical(manual["read_checkpoint"](folder), STATE)

    (folder / ".ftsafe-staging-0123456789ab").mkdir()  # as a killed save of the first release left it
    newer = {name: tensor + 1 for name, tensor in STATE.items()}
    ftsafe.save_sharded(newer, folder, size)
    ftsafe.save_sharded(newer, tmp_path / "fresh", size)
    assert identical(manual["read_checkpoint"](folder), newer)
    assert {path.name for path in folder.glob("model*")} == {path.name for path in (tmp_path / "fresh").iterdir()}
