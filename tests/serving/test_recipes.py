"""The manual's recipes that need a launcher, run as they are printed. tests/test_docs.py runs the others."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
import torch

import ftsafe
from support import FREE_THREADED, LIMIT, printed, run_python

dask, joblib = pytest.importorskip("dask"), pytest.importorskip("joblib")


def test_gunicorns_threads(tmp_path):
    (tmp_path / "app.py").write_text(printed("serving", "def answer") + printed("serving", "def app"))
    command = printed("serving", "-m gunicorn").split()

    def ask(seed):
        with closing(HTTPConnection(*listener.getsockname(), timeout=4 * LIMIT)) as connection:
            connection.request("GET", f"/?{seed}")
            response = connection.getresponse()
            assert response.status == 200
            return response.read()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = [f"--bind=fd://{listener.fileno()}", "--no-control-socket", f"--timeout={4 * LIMIT}"]
        with subprocess.Popen(
            [sys.executable, "-m", *command, *options], cwd=tmp_path, pass_fds=[listener.fileno()]
        ) as server:
            try:
                alone = list(map(ask, range(16)))
                with ThreadPoolExecutor(16) as clients:
                    assert list(clients.map(ask, [*range(16)] * 3)) == alone * 3
            finally:
                server.terminate()
    assert len(set(alone)) == 16


def test_torchrun_ranks(tmp_path):
    (tmp_path / "ranks.py").write_text(
        printed("training", "def rollout") + "import os; os.mkdir(f'done {os.getpid()}')"
    )
    _, *arguments = printed("training", "torchrun --").split()
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = ["--master-addr=127.0.0.1", f"--master-port={placeholder.getsockname()[1]}"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "PYTHON_GIL": "0" if FREE_THREADED else None}
    done = run_python("-m", "torch.distributed.run", *address, *arguments, cwd=tmp_path, env=variables)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("done *"))) == 2


POOLS = {
    "joblib": lambda task: joblib.Parallel(2, prefer="threads")(joblib.delayed(task)() for _ in range(4)),
    "dask": lambda task: dask.compute(*(dask.delayed(task)() for _ in range(4)), scheduler="threads"),
}


@pytest.mark.parametrize("run", POOLS.values(), ids=POOLS)
def test_a_block_reaches_a_pools_tasks_and_does_not_stay_in_its_workers(run):
    def dtypes():
        return set(run(lambda: torch.ones(1).dtype))

    for _ in range(2):  # the second time, Dask's workers exist already
        with ftsafe.default_dtype("fp64"):
            assert dtypes() == {torch.float64}
        assert dtypes() == {torch.float32}
