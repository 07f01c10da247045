import json
import stat
import subprocess
import sys

import pytest
from accelerate.utils import save_offload_index

from support import LIMIT, spawn

pytestmark = [pytest.mark.every_stack, pytest.mark.usefixtures("gated")]

HOLD_THE_FOLDER = (
    "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], 0), fcntl.LOCK_EX); print(flush=True); sys.stdin.read()"
)


def test_a_failed_write_keeps_the_old_index_and_its_permissions(tmp_path):
    path = tmp_path / "index.json"
    save_offload_index({"a": 1}, tmp_path)
    path.chmod(0o640)
    with pytest.raises(TypeError):
        save_offload_index({"b": object()}, tmp_path)
    save_offload_index({"c": 3}, offload_folder=str(tmp_path))
    assert json.loads(path.read_text()) == {"a": 1, "c": 3}
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert list(tmp_path.iterdir()) == [path]


def test_an_empty_index_needs_no_folder_and_another_does(tmp_path):
    save_offload_index(None, None)
    with pytest.raises(FileNotFoundError, match="missing"):
        save_offload_index({"a": 1}, tmp_path / "missing")


def test_a_writer_waits_for_another_process(tmp_path):
    command = [sys.executable, "-c", HOLD_THE_FOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        writing = spawn(save_offload_index, {"a": 1}, tmp_path)
        with pytest.raises(TimeoutError):
            writing.result(0.1)
    writing.result(LIMIT)
    assert (tmp_path / "index.json").exists()
