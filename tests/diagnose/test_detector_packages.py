"""What the detector sees in installed packages and plain objects, beside correct programs that look like it."""

import contextlib
import importlib.util
import io
import sys
import threading

import pytest
import torch
from safetensors.torch import save
from torch import nn

import ftsafe
from support import unordered

pytestmark = pytest.mark.every_stack
X = torch.ones(1, 1)

VENDOR = """
import sys, threading, torch

mode, cache, calls = "usual", None, 0

class Helper:
    def __init__(self):
        self.found = {}

    def note(self, name, value):
        self.found[name] = value

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.named, self.keyed, self.steps, self.helper = {}, {}, [], Helper()
        self.anchors, self.scale = [torch.ones(1)], 1

    def forward(self, x, job=lambda net, x: None):
        job(self, x)
        return x * self.scale

    def by_name(self, x):
        self.named["stem"] = x

    def by_key(self, x, key="stem"):
        self.keyed[key] = x

    def by_steps(self, x):
        self.steps.clear()
        self.steps.append(x)

    def by_helper(self, x):
        self.helper.note("stem", x)

    def correctly(self, x):
        self.steps.append(x)
        self.keyed[threading.get_ident()] = x
        key = threading.get_ident()
        self.keyed[key] = x
        key = id(x)
        self.keyed[key] = x
        del self.keyed[key]
        anchors = [anchor.to(x.dtype) for anchor in self.anchors]
        self.anchors = anchors

    def set_scale(self, scale):
        self.scale = scale

    def sample(self, x, scale):
        self.scale = scale
        return self(x)

class Predictor:
    def __init__(self):
        self.encoder, self.features, self.table = torch.nn.Linear(1, 1), None, None

    def set_image(self, image):
        self.features = self.encoder(image)

    def touch(self):
        self.last_used = object()

    def predict(self):
        if self.table is None:
            self.table = torch.ones(1)
        return self.table if self.features is None else self.features * self.table

def swap_own():
    global mode
    before, mode = mode, "special"
    mode = before

def swap_stdout():
    before, sys.stdout = sys.stdout, None
    sys.stdout = before

def swap_dtype():
    torch.set_default_dtype(torch.float64)
    torch.set_default_dtype(torch.float32)

def remember(value):
    global cache, calls
    cache = value
    calls += 1

"""


@pytest.fixture
def vendor(tmp_path, races, monkeypatch):
    (file := tmp_path / "site-packages" / "vendor.py").parent.mkdir()
    file.write_text(VENDOR)
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("vendor", file))
    monkeypatch.setitem(sys.modules, "vendor", module)
    spec.loader.exec_module(module)
    return module


def files_in(race):
    return [place["file"] for place in race["accesses"][0]["stack"][:2]]


@pytest.mark.parametrize("how", ["by_name", "by_key", "by_steps", "by_helper"])
def test_state_in_a_container_races_without_the_shims_only(how, vendor, races):
    def serve(net):
        unordered(*[lambda: net(torch.rand(1), getattr(vendor.Net, how))] * 3)

    with ftsafe.patched():
        serve(vendor.Net())
    assert races == []
    serve(vendor.Net())
    assert races and files_in(races[0]) == [vendor.__file__, __file__]


def test_one_hook_function_on_each_requests_own_layer_does_not_race(races):
    def hook(*_):
        pass

    def request():
        with (layer := nn.Identity()).register_forward_hook(hook):
            layer(X)

    unordered(request, request)
    assert races == []


def test_logs_tables_by_request_and_equal_lists_do_not_race(vendor, races):
    net = vendor.Net()
    unordered(*[lambda: net(torch.rand(1), vendor.Net.correctly)] * 3)
    assert races == []


def test_what_a_method_leaves_for_a_later_call_races_though_calls_take_turns(shims, vendor, races):
    net = vendor.Net()
    unordered(*(lambda scale=scale: net.sample(X, scale) for scale in (2, 3, 4)))
    assert races == []
    unordered(*(lambda scale=scale: (net.set_scale(scale), net(X)) for scale in (5, 6)))
    assert [race["state"] for race in races] == ["Net.scale"]


def test_a_plain_object_that_holds_a_module_races_unless_it_is_locked_or_the_requests_own(shims, vendor, races):
    def segment(predictor, lock=None):
        with lock or threading.Lock():
            predictor.set_image(X)
            return predictor.predict()

    locked, unchanged, shared, lock = *(vendor.Predictor() for _ in range(3)), threading.Lock()
    unordered(
        *[lambda: (segment(locked, lock), segment(vendor.Predictor()), unchanged.predict(), unchanged.touch())] * 3
    )
    assert races == []
    unordered(*[lambda: segment(shared)] * 2)
    assert [race["state"] for race in races] == ["Predictor.features"]


@pytest.mark.parametrize(
    ("swap", "state"), [("swap_own", "vendor.mode"), ("swap_stdout", "sys.stdout"), ("swap_dtype", "dtype")]
)
def test_a_packages_swaps_race_and_its_caches_do_not(swap, state, vendor, races):
    unordered(*[lambda: vendor.remember(object())] * 3)
    assert races == []
    unordered(*[lambda: getattr(vendor, swap)()] * 2)
    assert state in races[0]["state"] and files_in(races[0]) == [vendor.__file__, __file__]


def test_redirections_of_stdout_race(races):
    def quietly():
        with contextlib.redirect_stdout(io.StringIO()):
            pass

    unordered(quietly, quietly)
    assert [race["state"] for race in races] == ["sys.stdout"]


def overlapping(first, second):
    """Run `second` in the middle of `first`, by a means that the detector does not follow."""
    flags = set()

    def until(flag):
        while flag not in flags:
            threading.Event().wait(0.001)

    jobs = [lambda: first(lambda: (flags.add("in"), until("out"))), lambda: (until("in"), second(), flags.add("out"))]
    threads = [threading.Thread(target=job) for job in jobs]
    [each.start() for each in threads], [each.join() for each in threads]


def test_asking_for_the_dtype_races_while_it_is_another_requests(shims, races):
    def request(pause=lambda: None):
        old = torch.get_default_dtype()
        torch.set_default_dtype(torch.bfloat16)
        pause()
        torch.set_default_dtype(old)

    unordered(request, request)
    assert races == []
    overlapping(request, request)
    assert {race["state"] for race in races} == {"torch's default dtype"}


def test_a_hook_races_if_it_is_one_requests_and_reaches_another(shims, vendor, races):
    layer, seen = nn.Identity(), threading.local()

    def hooked(hook, *, fires=True, block=contextlib.nullcontext):
        def request(pause):
            with block(), layer.register_forward_hook(hook):
                pause()
                return fires and layer(X)

        overlapping(request, lambda: layer(X))

    hooked(lambda *_: None, fires=False)
    hooked(lambda *_: None, block=ftsafe.isolated)
    hooked(lambda _, __, out: setattr(seen, "out", out))
    hooked(lambda _, __, out: out if threading.get_ident() else None)
    assert races == []
    hooked(lambda _, __, out: out + 1)
    (race,) = races
    assert race["state"] == "a hook on Identity" and "isolated" in race["remedy"]


@pytest.mark.parametrize("write", [save, lambda weights: torch.save({"model": weights}, io.BytesIO())])
def test_saving_races_with_a_change_unless_it_is_inside_shared(write, shims, races):
    layer = nn.Linear(1, 1)

    def swap():
        with ftsafe.exclusive(layer):
            layer.load_state_dict(nn.Linear(1, 1).state_dict())

    def save_safely():
        with ftsafe.shared(layer):
            write(layer.state_dict())

    unordered(swap, save_safely, swap)
    assert races == []
    unordered(lambda: write(layer.state_dict()), swap)
    (race,) = races
    assert race["kind"] == "weights" and "ftsafe.shared" in race["remedy"]
    assert race["stored_at"][0]["file"] == nn.modules.module.__file__ and files_in(race)[0] == __file__
