import sysconfig

import pytest

from support import run_program

pytestmark = pytest.mark.every_stack


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="only free-threaded objects have locks")
@pytest.mark.parametrize("table", ["request._open_scopes", "ForkAware.living", "objects.holders"])
def test_a_child_does_not_wait_for_the_lock_inside_one_of_our_tables(table):
    run_program(f"""
        import ctypes, os, signal, threading
        os.register_at_fork(after_in_child=lambda: signal.alarm(10))
        from ftsafe._process.fork import ForkAware, LeafLock
        from ftsafe._sync import request
        from ftsafe._sync.object_locks import locked, objects
        from ftsafe._overrides.overrides import Overrides

        def use_both():
            with Overrides({{"key": 1}}), LeafLock(), locked(objects):
                return request.lookup("key")

        other = threading.Thread(target=lambda: locked(objects).acquire())  # a plain loop locks to read its entry
        other.start()
        other.join()
        with Overrides():
            mutex = ctypes.c_uint8.from_address(id({table}) + 10)  # PyObject.ob_mutex
            mutex.value = 1
            if not (pid := os.fork()):
                os._exit(use_both() != 1)
            mutex.value = 0
        assert os.waitpid(pid, 0)[1] == 0
    """)


def test_an_object_is_whole_by_the_time_that_a_fork_can_find_it():
    run_program("""
        from ftsafe._process.fork import ForkAware

        register, kinds = ForkAware.__init__, set()

        def as_if_forked_at_once(owner):
            register(owner)
            owner.after_fork()
            kinds.add(type(owner).__name__)

        ForkAware.__init__ = as_if_forked_at_once
        import ftsafe.auto
        from ftsafe.stress.scenarios._sharing import word_tokenizer

        ftsafe.gc_paused(), word_tokenizer()("one")
        assert kinds >= {"LeafLock", "Lock", "Lease", "_Pauses"}, kinds
    """)


def test_a_fork_waits_for_a_store_to_a_class():
    run_program("""
        import os, threading
        from ftsafe._patching.patch import Patch

        storing, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)

        class Slow(type):
            def __setattr__(kind, name, value):
                storing.set()
                assert forking.wait(10)
                threading.Event().wait(0.2)  # time for a fork that does not wait to happen
                super().__setattr__(name, value)

        owner = Slow("Owner", (), {})
        threading.Thread(target=Patch().set, args=(owner, "stored", True)).start()
        assert storing.wait(10)
        if not (pid := os.fork()):
            os._exit(not hasattr(owner, "stored"))
        assert os.waitpid(pid, 0)[1] == 0
    """)


def test_a_child_empties_another_threads_autocast_cache_only_when_it_uses_autocast():
    run_program("""
        import os, threading, torch, ftsafe
        ftsafe.install(only="torch.autocast_cache")
        inside, done, clears = threading.Event(), threading.Event(), []

        def own_the_cache():
            with torch.autocast("cpu"):
                inside.set()
                done.wait(20)

        threading.Thread(target=own_the_cache).start()
        assert inside.wait(10)
        torch.clear_autocast_cache = lambda: clears.append(1)
        if not (pid := os.fork()):
            at_fork = len(clears)
            with torch.autocast("cpu"):
                os._exit((at_fork, len(clears), torch.is_autocast_cache_enabled()) != (0, 1, True))
        done.set()
        assert os.waitpid(pid, 0)[1] == 0
    """)


def test_exclusive_in_a_child_does_not_wait_for_calls_that_the_fork_left_behind():
    run_program("""
        import os, threading, torch, ftsafe.auto
        inside, done = threading.Event(), threading.Event()
        layer = torch.nn.Identity()
        layer.register_forward_pre_hook(lambda *_: (inside.set(), done.wait(30)) and None)
        threading.Thread(target=layer, args=(1,)).start()
        assert inside.wait(10)
        if not (pid := os.fork()):
            try:
                with ftsafe.exclusive(layer, timeout=5):
                    os._exit(0)
            finally:
                os._exit(1)
        status = os.waitpid(pid, 0)[1]
        done.set()
        assert status == 0
    """)
