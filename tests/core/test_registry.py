import importlib
import sys
import threading
from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace

import pytest

from ftsafe._errors import NotNeeded, ShimError
from ftsafe._patching.registry import Registry
from ftsafe._patching.selection import resolve
from ftsafe._patching.shim import Shim
from support import LIMIT, elsewhere, spawn

pytestmark = pytest.mark.every_stack
ALL = frozenset({"library.answer"})
SOURCE = "def answer(): return 'stock'\n"


def mend(module, patch):
    patch.redirect(module, "answer", lambda stock: lambda: "mended")


@pytest.fixture
def registry_for():
    with ExitStack() as cleanup:

        def make(module_name, apply=mend):
            registry = Registry([Shim("library.answer", (module_name,), "A hazard.")], lambda shim: apply)
            cleanup.callback(registry.uninstall)
            return registry

        yield make


@pytest.fixture
def hooks(monkeypatch):
    """Lets a made-up module call back into the test while it is being imported."""
    monkeypatch.setitem(sys.modules, "hooks", namespace := SimpleNamespace())
    return namespace


def state(registry):
    return registry.status()["library.answer"][1:3]


def test_a_later_import_is_patched_and_shows_no_trace_of_the_hook(write_module, registry_for):
    finders, registry = list(sys.meta_path), registry_for(name := write_module(SOURCE))
    registry.install(ALL)
    assert state(registry) == ("waiting", f"{name} is not imported yet")
    module = import_module(name)
    assert (module.answer(), state(registry)) == ("mended", ("active", ""))
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
    assert importlib.reload(module).answer() == "mended"
    registry.uninstall()
    assert (module.answer(), state(registry)[0], sys.meta_path) == ("stock", "off", finders)


def test_install_waits_for_an_import_that_another_thread_has_begun(write_module, registry_for, hooks):
    begun, finish = threading.Event(), threading.Event()
    hooks.pause = lambda: (begun.set(), finish.wait(LIMIT))
    registry = registry_for(name := write_module("import hooks; hooks.pause()\n" + SOURCE))
    importing = spawn(import_module, name)
    begun.wait(LIMIT)
    installing = spawn(registry.install, ALL)
    with pytest.raises(TimeoutError):
        installing.result(0.1)
    finish.set()
    installing.result(LIMIT)
    assert importing.result(LIMIT).answer() == "mended"


def test_no_importer_sees_the_module_before_it_is_patched(write_module, registry_for):
    name, second = write_module(SOURCE), []

    def mend_slowly(module, patch):
        second.append(spawn(lambda: import_module(name).answer()))
        with pytest.raises(TimeoutError):
            second[0].result(0.1)
        mend(module, patch)

    registry_for(name, mend_slowly).install(ALL)
    import_module(name)
    assert second[0].result(LIMIT) == "mended"


def test_install_from_inside_the_targets_own_import_applies_afterwards(write_module, registry_for, hooks):
    registry = registry_for(name := write_module("import hooks; hooks.install()\n" + SOURCE))
    hooks.install = lambda: registry.install(ALL)
    module = import_module(name)
    assert (state(registry)[0], module.answer()) == ("active", "mended")


def test_blocks_overlap_across_threads_and_outlast_uninstall(write_module, registry_for):
    registry = registry_for(name := write_module(SOURCE))
    module, first, second = import_module(name), registry.holding(ALL), registry.holding(ALL)
    first.__enter__()
    elsewhere(second.__enter__)
    first.__exit__(None, None, None)
    registry.uninstall()
    assert module.answer() == "mended"
    elsewhere(second.__exit__, None, None, None)
    assert module.answer() == "stock"


@pytest.mark.filterwarnings("ignore::ftsafe.FtsafeWarning")
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (NotNeeded("fixed upstream"), ("not needed", "fixed upstream")),
        (ShimError("reshaped"), ("unknown", "reshaped")),
        (KeyError("surprise"), ("failed", "KeyError: 'surprise'")),
    ],
)
def test_a_shim_that_cannot_apply_is_rolled_back_and_says_why(write_module, registry_for, error, expected):
    def half_mend(module, patch):
        mend(module, patch)
        raise error

    registry = registry_for(name := write_module(SOURCE), half_mend)
    registry.install(ALL)
    assert (import_module(name).answer(), state(registry)) == ("stock", expected)


def test_strict_raises_from_the_import_or_from_install(write_module, registry_for):
    registry = registry_for(name := write_module("reshaped = True"))
    registry.install(ALL, strict=True)
    with pytest.raises(ShimError, match=r"library\.answer cannot apply: .*answer does not exist"):
        import_module(name)
    registry.uninstall()
    import_module(name)
    with pytest.raises(ShimError, match="cannot apply"):
        registry.install(ALL, strict=True)
    assert state(registry)[0] == "off"


def test_an_absent_library_is_not_needed(registry_for):
    (registry := registry_for("absent.part")).install(ALL, strict=True)
    assert state(registry) == ("not needed", "absent is not installed")


KNOWN = ["accelerate.environment", "accelerate.to_kwargs", "torch.autocast"]


@pytest.mark.parametrize("typed", [" Accelerate ", "accelerate.environment, ACCELERATE.to-kwargs,", ["accelerate"]])
def test_names_work_as_people_type_them(typed):
    assert resolve(typed, KNOWN, "only") == set(KNOWN[:2])


@pytest.mark.parametrize(("typed", "nearest"), [("acelerate", "accelerate"), ("autocast", "torch.autocast")])
def test_an_unknown_name_gets_the_nearest(typed, nearest):
    with pytest.raises(ValueError, match=f"FTSAFE_SKIP: .*'{typed}'. Did you mean '{nearest}'"):
        resolve(typed, KNOWN, "FTSAFE_SKIP")
