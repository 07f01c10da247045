"""`ftsafe run --detect` and `pytest --ftsafe-detect`, as a user runs them. The race is on a variable: torch is slow."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from ftsafe.cli import main
from support import LIMIT, run_python

pytestmark = [pytest.mark.every_stack, pytest.mark.slow]

RACY = """
import os, sys, threading

def handle(value):
    os.environ["MODE"] = value
    return os.environ["MODE"]

def serve(name=None):
    threads = [threading.Thread(target=handle, args=[value], name=name) for value in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
"""


def detect(folder, ending, *options):
    (folder / "app.py").write_text(RACY + textwrap.dedent(ending))
    return run_python("-m", "ftsafe", "run", "--detect", *options, "app.py", "--json", cwd=folder)


def test_a_race_is_told_once_in_text_and_json(tmp_path):
    done = detect(tmp_path, "serve('\\x1b[2J<b>'); serve(); print(sys.argv[1:])", "--json", "races.json")
    assert (done.returncode, done.stdout) == (66, "['--json']\n")
    assert done.stderr.count("RACE: ") == 1 and done.stderr.endswith("ftsafe: 1 race found\n")
    assert 'app.py", line 5, in handle\n      os.environ["MODE"] = value\n' in done.stderr
    assert "on \\x1b[2J<b>:" in done.stderr and "threading.py" not in done.stderr and "  Remedy: " in done.stderr
    report = json.loads((tmp_path / "races.json").read_text())
    (race,) = report["races"]
    assert (report["format"], report["accepted"], report["problems"], race["kind"]) == (1, [], [], "environment")
    assert race["accesses"][0]["thread"] == "\x1b[2J<b>" and race["accesses"][0]["stack"][0]["line"] == 5


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("handle('a')", 0),
        ("sys.exit(3)", 3),
        ("serve(); sys.exit(3)", 3),
        ("serve(); os._exit(0)", 66),
        ("os.kill(os.getpid(), 15)", -15),
        ("serve(); os.kill(os.getpid(), 9)", 66),
        (
            "import subprocess\n"
            "if __name__ == '__main__': subprocess.run([sys.executable, '-c', 'import app; app.serve()'])",
            66,
        ),
    ],
)
def test_the_exit_status_is_the_programs_unless_only_a_race_is_wrong(ending, status, tmp_path):
    done = detect(tmp_path, ending)
    assert done.returncode == status and "failed" not in done.stderr, done.stderr


def test_locks_work_to_the_very_end_and_the_shims_can_be_left_off(tmp_path):
    ending = """
        class Last:
            lock, again, make, write = threading.Lock(), threading.RLock(), threading.Lock, os.write
            def __del__(self):
                with self.lock, self.again, type(self).make():
                    self.write(1, b"closed")
        os.last = Last()
        print("ftsafe._control" in sys.modules, flush=True)
    """
    for options, output in ((), "True\nclosed"), (["--no-shims"], "False\nclosed"):
        done = detect(tmp_path, ending, *options)
        assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (0, output, 3), done.stderr


@pytest.mark.parametrize("place", ["app.py:5", " ./app.py : handle "])
def test_a_known_race_is_accepted_by_its_place(place, tmp_path):
    done = detect(tmp_path, "serve()", "--accept", place, "--accept", "pp.py:5", "--json", "races.json")
    assert done.returncode == 0 and "RACE" not in done.stderr
    assert done.stderr.endswith("accepted place pp.py:5\nftsafe: no races found, and 1 accepted\n")
    assert len(json.loads((tmp_path / "races.json").read_text())["accepted"]) == 1


def test_a_comment_accepts_a_race(tmp_path):
    (tmp_path / "app.py").write_text(RACY.replace("= value\n", "= value  # ftsafe: accept\n") + "serve()")
    done = run_python("-m", "ftsafe", "run", "--detect", "-m", "app", cwd=tmp_path)
    assert done.returncode == 0 and "1 accepted" in done.stderr


def test_a_signal_reaches_the_program(tmp_path):
    # Not one long wait: Python leaves a signal that comes just before a blocking call until that returns.
    source = "import signal, sys, time\nsignal.signal(15, lambda *_: sys.exit(7))\nprint(flush=True)\n"
    (app := tmp_path / "app.py").write_text(source + "for _ in range(6000): time.sleep(0.01)")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "ftsafe", "run", "--detect", app], **pipes) as command:
        command.stdout.readline()
        command.send_signal(signal.SIGTERM)
        assert command.wait(LIMIT) == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--detect", "--accept", "app.py"], "FILE:LINE or FILE:FUNCTION"),
        (["--detect", "--json", os.path.join(os.devnull, "races.json")], "cannot write"),
        (["--no-shims"], "go with --detect"),
    ],
)
def test_bad_options_get_one_line_before_the_run(options, message, capsys):
    assert main(["run", *options, __file__]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_anyio_orders_by_awaiting_and_by_a_limit_of_one(backend, tmp_path):
    pytest.importorskip(backend), pytest.importorskip("anyio")
    ending = f"""
        import anyio
        from anyio.to_thread import run_sync
        async def main():
            for value in "ab":
                await run_sync(handle, value)
            one = anyio.CapacityLimiter(1)
            async with anyio.create_task_group() as tasks:
                for value in "cde":
                    tasks.start_soon(lambda value=value: run_sync(handle, value, limiter=one))
            await run_sync(lambda: (handle("f"), anyio.from_thread.run_sync(handle, "g"), handle("h")))
            handle("i")
        anyio.run(main, backend={backend!r})
    """
    done = detect(tmp_path, ending)
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr


def test_the_devicepool_orders_its_tasks(tmp_path):
    ending = """
        import ftsafe, torch
        layer = torch.nn.Dropout().eval()
        def handle(p):
            layer.p = p
            return layer(torch.ones(1))
        with ftsafe.DevicePool({"cpu": 2}) as pool:
            for p in range(9):
                pool.submit(handle, p / 10).result()
                handle(0.95)
            pool.submit(handle, 0.1)
        handle(0.2)
    """
    done = detect(tmp_path, ending)
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["plain", "xdist"])
def test_pytest_fails_the_test_that_raced(workers, tmp_path):
    tests = "\ndef test_racy():\n    serve()\n\ndef test_sound():\n    handle('d')\n"
    (tmp_path / "test_app.py").write_text(RACY + tests)
    command = "-m", "pytest", "--ftsafe-detect", "--ftsafe-json", "races.json", *workers
    done = run_python(*command, cwd=tmp_path)
    assert done.returncode == 1 and "ERROR test_app.py::test_racy" in done.stdout and "2 passed, 1 error" in done.stdout
    assert "ftsafe: 1 race found" in done.stdout
    assert len(json.loads((tmp_path / "races.json").read_text())["races"]) == 1
    if not workers:
        assert run_python(*command, "--ftsafe-accept", "test_app.py:handle", cwd=tmp_path).returncode == 0


SERVICE = """
import asyncio, contextlib, os, socket, sys
import fastapi, uvicorn

@contextlib.asynccontextmanager
async def lifespan(app):
    await asyncio.to_thread(handle, "start", "LOCKED")
    yield
    handle("end", "LOCKED")

app, lock = fastapi.FastAPI(lifespan=lifespan), asyncio.Lock()

def handle(value, name):
    os.environ[name] = value
    return os.environ[name]

@app.get("/locked/{value}")
async def locked(value: str):
    async with lock:
        await fastapi.concurrency.run_in_threadpool(handle, value, "LOCKED")
        return await asyncio.to_thread(handle, value * 2, "LOCKED")

@app.get("/racy/{value}")
def racy(value: str) -> str:
    os.environ["RACY"] = value
    return os.environ["RACY"]

listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
"""


def test_a_servers_requests_race_although_a_client_sends_one_at_a_time(tmp_path):
    pytest.importorskip("fastapi"), pytest.importorskip("uvicorn")
    from http.client import HTTPConnection

    (app := tmp_path / "app.py").write_text(SERVICE)
    command = [sys.executable, "-m", "ftsafe", "run", "--detect", "--json", tmp_path / "races.json", app]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            connection = HTTPConnection("127.0.0.1", int(server.stdout.readline()), timeout=LIMIT)
            for path in [f"/{route}/{value}" for route in ("locked", "racy") for value in "abc"]:
                connection.request("GET", path)
                assert path[-1].encode() in connection.getresponse().read()
            connection.close()
        finally:
            server.terminate()
        assert server.wait(LIMIT) == 66, server.stderr.read()
    report = json.loads((tmp_path / "races.json").read_text())
    assert [race["state"] for race in report["races"]] == ["os.environ['RACY']"] and report["problems"] == []


@pytest.mark.parametrize(("requests", "ending"), [(1, "nothing was checked"), (2, "no races found")])
def test_the_summary_says_what_it_saw_and_clears_no_program_with_one_request(requests, ending, tmp_path):
    program = (
        f"for value in range({requests}): (t := threading.Thread(target=handle, args=[str(value)])).start(); t.join()"
    )
    *_, coverage, verdict = detect(tmp_path, program).stderr.splitlines()
    assert f"saw {requests} request" in coverage and "could not watch" in coverage and ending in verdict
