"""What needs a process of its own: intra-op threads, fork, Ctrl-C and exit."""

import signal
import textwrap

import pytest

from support import run_program, run_python

pytestmark = pytest.mark.every_stack


def test_intra_op_threads_fork_and_exit():
    output = run_program("""
        import os, threading, warnings, torch, ftsafe
        from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

        def threads_after_work():
            torch.ones(1 << 18).sum()
            return torch.get_num_threads()

        torch.set_num_threads(4)
        pool, both = ftsafe.DevicePool({"cpu": 2}), threading.Barrier(2)
        assert list(pool.map(lambda _: (both.wait(), threads_after_work())[1], range(2))) == [2, 2]
        assert torch.get_num_threads() == ThreadPoolExecutor().submit(torch.get_num_threads).result() == 4

        go = threading.Event()
        tasks = [pool.on(after=go).submit(int) for _ in range(3)]
        warnings.simplefilter("ignore", DeprecationWarning)
        if not os.fork():
            assert all(isinstance(task.exception(), BrokenExecutor) for task in tasks)
            try:
                pool.submit(int)
            except BrokenExecutor as error:
                assert "fork" in str(error)
                pool.wait()
                print("child", ftsafe.DevicePool({"cpu": 1}).submit(int).result())
            raise SystemExit
        assert os.wait()[1] == 0
        pool.submit(print, "finished at exit")
        threading.Timer(0.05, go.set).start()
    """)
    assert output.splitlines() == ["child 0", "finished at exit"]


def test_ctrl_c_while_waiting_for_room_ends_the_program_without_running_the_queue():
    source = """
        import os, signal, threading, ftsafe
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool, cancelled = ftsafe.DevicePool({"cpu": 1}, max_bytes=1), threading.Event()

        def interrupt():
            while pool.stats()["cpu"].submitted < 3:
                cancelled.wait(0.001)
            os.kill(os.getpid(), signal.SIGINT)
            print("the running task ends:", cancelled.wait(30))

        pool.on(nbytes=1).submit(interrupt)
        pool.submit(print, "queued").add_done_callback(lambda _: cancelled.set())
        pool.on(nbytes=1).submit(print, "waiting for room")
    """
    done = run_python("-c", textwrap.dedent(source))
    assert done.returncode == -signal.SIGINT
    assert done.stdout == "the running task ends: True\n"
    assert done.stderr.count("Traceback") == 1
