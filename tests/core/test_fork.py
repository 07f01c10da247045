import sysconfig

import pytest

from support import run_program

pytestmark = pytest.mark.every_stack


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="only free-threaded objects have locks")
@pytest.mark.parametrize("table", ["layers._open_layers", "ForkAware.living"])
def test_a_child_does_not_wait_for_the_lock_inside_one_of_our_tables(table):
    run_program(f"""
        import ctypes, os, signal, threading
        os.register_at_fork(after_in_child=lambda: signal.alarm(10))
        from ftsafe.core.fork import ForkAware, LeafLock
        from ftsafe.core.scope import layers
        from ftsafe.core.scope.thread_scope import ThreadScope

        def use_both():
            with ThreadScope({{"key": 1}}), LeafLock():
                return layers.lookup("key")

        with ThreadScope():
            # Contended tables have been read by several threads, and are read without their lock from then on.
            reader = threading.Thread(target=lambda: [key in {table} for key in {table}])
            reader.start()
            reader.join()
            mutex = ctypes.c_uint8.from_address(id({table}) + 10)  # PyObject.ob_mutex
            mutex.value = 1
            if not (pid := os.fork()):
                os._exit(use_both() != 1)
            mutex.value = 0
        assert os.waitpid(pid, 0)[1] == 0
    """)
