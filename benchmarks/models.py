"""What the model lock and its barriers cost: on models with many modules, beside other models, and outside calls."""

import copy
import threading
from contextlib import contextmanager, nullcontext
from time import thread_time

import torch
from harness import median_ratio, report
from torch import nn

import ftsafe


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.activation = nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU()

    def forward(self, x):
        return x + self.activation(self.linear(self.norm(x)))


class InPlaceBlock(Block):
    """It has a store to a temporary, which a barrier has to look at each time."""

    def forward(self, x):
        out = self.activation(self.linear(self.norm(x)))
        out += x
        return out


class Storing(nn.Module):
    def forward(self, x):
        self.last = x + 1
        return self.last


class Beam:
    def __init__(self):
        self.tokens = []

    def grow(self, token):
        self.tokens.append(token)


class Searching(nn.Module):
    def forward(self, steps):
        return search(steps)


def search(steps):
    beam = Beam()
    for token in range(steps):
        beam.grow(token)


def cpu_seconds(job, repeats=1):
    """This thread's own time, which another thread's work does not add to."""
    began = thread_time()
    for _ in range(repeats):
        job()
    return thread_time() - began


@contextmanager
def another_model_changing():
    other, stop = ftsafe.share(nn.Sequential(Storing())), threading.Event()

    def work():
        while not stop.wait(0.001):
            other.train()(X), other.eval(), other.double().float()

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop.set(), thread.join()


def many_modules(kind, count, beside, label):
    stock = nn.Sequential(*(kind() for _ in range(count // 4))).eval()
    shared, repeats = ftsafe.share(copy.copy(stock)), 10_000 // count  # over the very same layers

    def first_call():
        fresh = ftsafe.share(copy.copy(stock))
        return cpu_seconds(lambda: fresh(X))

    with beside():
        shared(X), stock(X)
        steady = median_ratio(*(lambda m=m: cpu_seconds(lambda: m(X), repeats) for m in (shared, stock)), 31)
        first = median_ratio(first_call, lambda: cpu_seconds(lambda: stock(X)), 15)
    report(f"{count:,} modules{label}, a steady call", f"{steady:.2f}x", "<= 1.1x")
    report(f"{count:,} modules{label}, a first call", f"{first:.2f}x", "<= 2x")


def hot_loop():
    """The stock side runs a copy of the code that no call has met."""
    untouched = {"Beam": type("Beam", (), {name: clone(vars(Beam)[name], {}) for name in ("__init__", "grow")})}
    stock, model = clone(search, untouched), ftsafe.share(Searching())
    for label, job, beside in (
        ("inside a call", model, nullcontext),
        ("outside any call", search, nullcontext),
        ("outside, while a call is in flight", search, a_call_in_flight),
    ):
        with beside():
            ratio = median_ratio(*(lambda f=f: cpu_seconds(lambda: f(20_000), 10) for f in (job, stock)), 31)
        report(f"a tight loop that calls run too, {label}", f"{ratio:.2f}x", "1x" * (job is search))


@contextmanager
def a_call_in_flight():
    model, is_inside, stop = ftsafe.share(nn.Identity()), threading.Event(), threading.Event()
    model.register_forward_hook(lambda *_: (is_inside.set(), stop.wait(), None)[-1])
    thread = threading.Thread(target=model, args=[X])
    thread.start(), is_inside.wait()
    try:
        yield
    finally:
        stop.set(), thread.join()


def assignments():
    """`Module.__setattr__` stays watched once any call has been made, so stock runs a copy of it."""
    setter, layer = clone(nn.Module.__setattr__, nn.Module.__setattr__.__globals__), nn.Linear(2, 2)
    jobs = (
        lambda f=f: cpu_seconds(lambda: f(layer, "training", True), 10_000) for f in (nn.Module.__setattr__, setter)
    )
    report("an assignment on a module, outside any call", f"{median_ratio(*jobs, 31):.2f}x", "1x")


def clone(function, namespace):
    code = function.__code__.replace(co_qualname=f"copy of {function.__name__}")
    return type(function)(code, namespace, closure=function.__closure__)


X = torch.ones(1, 16)
torch.set_num_threads(1)
with torch.no_grad():
    for count in (1_000, 10_000):
        many_modules(Block, count, nullcontext, "")
        many_modules(Block, count, another_model_changing, " beside a changing model")
        many_modules(InPlaceBlock, count, nullcontext, " that add in place")
hot_loop()
assignments()
