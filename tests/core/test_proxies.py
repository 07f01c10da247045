"""A function's proxy passes for the function, and is made without holding up other threads."""

import inspect
import json
import pickle
import textwrap
from functools import partial
from types import ModuleType

import pytest

import ftsafe
from ftsafe._overrides.overrides import Overrides
from support import FREE_THREADED, elsewhere, run_program

pytestmark = pytest.mark.every_stack


def undocumented(count: int = 1) -> int:
    return count


def described(function):
    names = ("__module__", "__name__", "__qualname__", "__doc__")
    return [*(getattr(function, name) for name in names), inspect.signature(function)]


@pytest.mark.parametrize("function", [textwrap.fill, json.JSONEncoder.encode, undocumented, divmod, str.strip.__call__])
def test_a_proxy_has_the_names_of_what_it_covers(function):
    library = ModuleType("library")
    library.function = function
    with Overrides() as scope:
        scope.override(library, "function", print)
        assert library.function is not function
        assert library.function.__wrapped__ is function
        assert library.function.__qualname__ == function.__qualname__
        if hasattr(function, "__module__"):
            assert described(library.function) == described(function)


def test_a_callable_without_a_name_can_be_covered():
    library = ModuleType("library")
    library.function = partial(divmod, 7)
    with Overrides() as scope:
        scope.override(library, "function", str)
        assert (library.function(2), elsewhere(lambda: library.function(2))) == ("2", (3, 1))


def test_a_bystander_can_pickle_a_proxy_by_name():
    stock = textwrap.fill
    with Overrides() as scope:
        scope.override(textwrap, "fill", print)
        pickled = elsewhere(lambda: pickle.dumps(textwrap.fill))
    assert pickle.loads(pickled) is stock


def test_owner_and_bystander_compile_through_a_proxy():
    import torch

    library = ModuleType("library")
    library.function = torch.nn.functional.softsign
    compiled = torch.compile(lambda x: library.function(x), backend="eager", fullgraph=True)
    with ftsafe.patched(only="torch.compile_on_threads"), Overrides() as scope:  # or stock may crash on a thread
        scope.override(library, "function", torch.neg)
        assert compiled(torch.ones(1)).item() == -1
        assert elsewhere(lambda: compiled(torch.ones(1)).item()) == 0.5


@pytest.mark.skipif(not FREE_THREADED, reason="the other thread would hold the GIL")
def test_making_a_proxy_does_not_wait_for_other_threads_to_stop():
    program = """
        import ctypes, gc, os, textwrap, threading
        from ftsafe._overrides.proxies import Proxy

        gc.disable()
        reader, writer = os.pipe()
        size, write = 1 << 22, ctypes.PyDLL(None).write  # it cannot be stopped until the pipe is drained
        threading.Thread(target=write, args=(writer, bytes(size), size)).start()
        size -= len(os.read(reader, 1))
        name = Proxy(textwrap, "fill", textwrap.fill).placed.__name__
        while size:
            size -= len(os.read(reader, size))
        print(name)
    """
    assert run_program(program, timeout=20) == "fill"
