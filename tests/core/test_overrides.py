"""Overrides on their own, against a made-up library with one switch of each kind."""

import asyncio
import linecache
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from multiprocessing.pool import ThreadPool
from pathlib import Path
from unittest import mock

import pytest

import ftsafe
from ftsafe._errors import ShimError
from ftsafe._overrides.propagation import ExplicitBlock
from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch
from ftsafe._sync import request
from ftsafe._sync.lock import EXCLUSIVE, Lock
from support import LIMIT, elsewhere, spawn

pytestmark = pytest.mark.every_stack

LIBRARY = """
    import sys
    from contextlib import contextmanager

    VERBOSE = False

    def is_verbose():
        return VERBOSE

    def colour():
        return "plain"

    class Layer:
        size = 1

        def build(self):
            return "real"

    def make_layer():
        return Layer()

    @contextmanager
    def tagged(tag):
        old = Layer.build
        Layer.build = lambda self: f"{tag}({old(self)})"
        try:
            yield tag
        finally:
            Layer.build = old

    REAL_BUILD = Layer.build

    @contextmanager
    def skipped():
        Layer.build = lambda self: "skipped"
        try:
            yield
        finally:
            Layer.build = REAL_BUILD

    @contextmanager
    def verbose():
        global VERBOSE
        old, VERBOSE = VERBOSE, True
        try:
            yield
        finally:
            VERBOSE = old

    @contextmanager
    def replaced(name, value, owner=None):
        owner = owner or sys.modules[__name__]
        old = getattr(owner, name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            setattr(owner, name, old)
"""


@pytest.fixture
def patch():
    yield (patch := Patch())
    patch.undo()
    assert not request.current()


@pytest.fixture
def library(write_module, patch):
    module = import_module(write_module(LIBRARY))
    make_request_local(patch, module, "tagged", "build")
    make_request_local(patch, module, "verbose", "VERBOSE")
    make_request_local(patch, module, "replaced", "setattr")
    module.build = lambda *_: module.Layer().build()
    return module


def test_a_replaced_method_is_the_owners_alone_and_the_original_comes_back(library, patch):
    original = library.Layer.build
    with library.tagged("a") as value, library.tagged("b"):
        assert (value, library.build(), elsewhere(library.build)) == ("a", "b(a(real))", "real")
    assert library.Layer.build is original
    assert not patch.notes


@pytest.mark.parametrize("is_local", [False, True])
def test_a_switch_that_puts_the_original_back_ends_the_enclosing_one_as_on_stock(library, patch, is_local):
    if is_local:
        make_request_local(patch, library, "skipped", "build")
    with library.skipped():
        with library.skipped():
            assert library.build() == "skipped"
        assert library.build() == "real"


def test_a_flag_is_never_written_even_for_warm_readers(library):
    def look():
        return library.VERBOSE, library.is_verbose()

    for _ in range(2000):
        look()
    kind, code = type(library), library.is_verbose.__code__
    with library.verbose():
        assert {look() for _ in range(2000)} == {(True, True)}
        assert elsewhere(look) == (False, False)
        library.VERBOSE = library.VERBOSE  # foreign save-and-restore code
        assert vars(library)["VERBOSE"] is False
    assert (type(library), library.is_verbose.__code__) == (kind, code)


def test_classes_functions_and_class_attributes_set_by_name(library):
    class Fused(library.Layer):
        pass

    def look():
        return type(library.make_layer()).__name__, library.colour(), library.make_layer().size

    with library.replaced("size", 2, library.Layer), library.replaced("Layer", Fused):
        with library.replaced("colour", lambda: "red"):
            captured = library.colour
            assert (look(), elsewhere(look)) == (("Fused", "red", 2), ("Layer", "plain", 1))
        with library.replaced("colour", lambda: "blue"):
            assert captured() == "plain", "an alias made during one block must not follow later ones"


def test_a_block_may_end_on_another_thread(library):
    original, block = library.Layer.build, library.tagged("a")
    block.__enter__()
    elsewhere(block.__exit__, None, None, None)
    assert (library.build(), library.Layer.build) == ("real", original)


def test_an_error_in_the_block_closes_it(library):
    with pytest.raises(KeyboardInterrupt), library.tagged("a"):
        raise KeyboardInterrupt
    assert library.build() == "real"


def mocked(library):
    below = library.Layer.build
    return mock.patch.object(library.Layer, "build", lambda self: f"mock({below(self)})")


def test_mock_patch_nests_on_either_side(library):
    original = library.Layer.build
    with library.tagged("a"), mocked(library), library.tagged("b"):
        assert (library.build(), elsewhere(library.build)) == ("b(mock(a(real)))", "mock(real)")
    assert library.Layer.build is original


@pytest.mark.parametrize("mock_is_first", [True, False])
def test_mock_patch_that_crosses_a_block_leaves_nothing_on(library, mock_is_first):
    original, makers = library.Layer.build, [lambda: library.tagged("a"), lambda: mocked(library)]
    blocks = []
    for make in reversed(makers) if mock_is_first else makers:
        blocks.append(make())
        blocks[-1].__enter__()
    for block in blocks:
        block.__exit__(None, None, None)
    assert library.build() == "real"
    with library.tagged("b"):
        assert library.build() == "b(real)"
    assert library.Layer.build is original


def test_uninstall_lets_an_open_block_drain(library, patch):
    original = library.Layer.build
    with library.tagged("a"):
        patch.undo()
        assert (library.build(), elsewhere(library.build)) == ("a(real)", "real")
    assert library.Layer.build is original
    with library.tagged("stock"):
        assert elsewhere(library.build) == "stock(real)"


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (Path.unlink, "cannot be read"),
        (lambda file: file.write_text(file.read_text().replace("yield tag", "yield 'x'")), "differs from the running"),
    ],
)
def test_without_trusted_source_users_take_turns_and_status_says_so(library, patch, spoil, reason):
    spoil(Path(library.__file__))
    linecache.clearcache()

    def second():
        with library.tagged("b"):
            return library.build()

    with library.tagged("a") as value, ThreadPoolExecutor(1) as pool:
        waiting = spawn(second)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        assert (value, library.build(), pool.submit(second).result(LIMIT)) == ("a", "a(real)", "b(a(real))")
    assert (waiting.result(LIMIT), library.build()) == ("b(real)", "real")
    assert reason in patch.notes[0]


def test_a_switch_that_no_longer_names_its_target_is_refused(library):
    with pytest.raises(ShimError, match="no longer uses register_parameter"):
        make_request_local(Patch(), library, "tagged", "register_parameter")


def in_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_work_handed_off_sees_the_block_and_the_same_workers_forget_it(library):
    start = threading.Thread.start
    with ThreadPoolExecutor(1) as executor, ThreadPool(1) as pool:
        routes = [
            in_a_thread,
            lambda function: in_a_thread(lambda: in_a_thread(function)),
            lambda function: next(executor.map(function, [0])),
            lambda function: pool.map(function, [0])[0],
            lambda function: pool.apply(func=function),
            lambda function: asyncio.run(asyncio.to_thread(function)),
            lambda function: elsewhere(ftsafe.carry(function)),
        ]
        with library.tagged("a"):
            assert {route(library.build) for route in routes} == {"a(real)"}
            assert elsewhere(lambda: executor.submit(library.build).result()) == "real"
            late = ftsafe.carry(library.build)
        assert {route(library.build) for route in routes} == {late()} == {"real"}
    assert threading.Thread.start is start


def test_a_lock_is_lent_only_by_carry_or_to_a_librarys_own_threads():
    def look():
        return "held" if claim in request.current() else None

    with ExplicitBlock(Lock("a lock"), EXCLUSIVE, "a block") as claim, ThreadPoolExecutor(1) as pool:
        assert (in_a_thread(look), pool.submit(look).result()) == (None, None)
        assert elsewhere(ftsafe.carry(look)) == "held"
        assert eval("pool.submit(look).result()", {"__name__": "transformers.loader", "pool": pool, "look": look})


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_only_the_forking_threads_blocks(library):
    foreign, original = library.tagged("foreign"), library.Layer.build
    elsewhere(foreign.__enter__)
    with library.verbose():
        if not (pid := os.fork()):
            os._exit(0 if library.is_verbose() and library.Layer.build is original else 1)
    foreign.__exit__(None, None, None)
    assert os.waitpid(pid, 0)[1] == 0
