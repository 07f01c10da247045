"""Models that are put together from ways to write. Calls that overlap must get what they get one after another."""

import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ftsafe
from support import EFFORT, LIMIT, NO_STALLS, spawn, wait_until

pytestmark = [pytest.mark.every_stack, NO_STALLS, pytest.mark.filterwarnings("ignore:Model keeps")]

# What is kept, the ways to write `x` into it, and how it is read back.
STATES = {
    "Box()": (["{}.v = x", "setattr({}, 'v', x)", "vars({})['v'] = x", "{}.put(x)", "{}.through = x"], "{}.v"),
    "Layer()": (["{}.v = x", "{}.__dict__.update(v=x)", "object.__setattr__({}, 'v', x)", "{}(x)"], "{}.v"),
    "{'v': 0}": (["{}['v'] = x", "{}.update(v=x)", "operator.setitem({}, 'v', x)", "dict.update({}, v=x)"], "{}['v']"),
    "[0]": (["{}[-1] = x", "{}.append(x)", "push = {}.append; push(x)", "{}[:] = [x]", "it = {}; it += [x]"], "{}[-1]"),
    "collections.deque([0])": (["{}.appendleft(x)", "{}[0] = x", "{}.extendleft([x])"], "{}[0]"),
    "torch.zeros(2)": (
        [
            *("{}.fill_(x)", "{}[0] = x", "{}.data[:1].fill_(x)", "{}.chunk(2)[0].fill_(x)", "{}.view(1, 2)[0, 0] = x"),
            *("torch.add(torch.zeros(2), x, out={})", "nn.init.constant_({}, x)", "{}.numpy()[0] = x"),
            *("torch._foreach_copy_([{}], [torch.full((2,), 1.0 * x)])", "it = {}; it *= 0; it += x"),
        ],
        "{}[0]",
    ),
    "numpy.zeros(2)": (
        ["{}[0] = x", "{}.fill(x)", "numpy.add([0, 0], x, {})", "numpy.copyto({}, x)", "{}.reshape(1, 2)[0][0] = x"],
        "{}[0]",
    ),
}
# Where the model keeps it, and how it is reached there.
PLACES = {
    "self.it = {}": "self.it",
    "self.box = Box(); self.box.it = {}": "self.box.it",
    "self.layers = nn.ModuleList([Layer(), Layer()]); self.layers[1].it = {}": "self.layers[1].it",
    "self.table = {{n: Box() for n in range(3000)}}; self.table[1234].it = {}": "self.table[1234].it",
    "self.rows = [[(None, {})]]": "self.rows[0][0][1]",
    "type(self).it = {}": "self.it",
}
# How the code comes by it: what `forward` says, and the name under which the write then has it.
WAYS = [
    ("{write}", "{place}"),
    ("kept = {place}; {write}", "kept"),
    ("{write}", "self.get()"),
    ("{write}", "self.property"),
    ("{write}", "({place} if x else None)"),
    ("helper({place}, x)", "given"),
    ("[helper(each, x) for each in [{place}]]", "given"),
    ("list(map(helper, [{place}], [x]))", "given"),
]
SOURCE = """
import collections, operator, numpy, torch
from torch import nn

class Box:
    v = 0
    through = property(None, lambda self, x: self.put(x))
    def put(self, x):
        self.v = x

class Layer(nn.Module):
    v = 0
    def forward(self, x):
        self.v = x

def helper(given, x):
    {helper}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {keep}

    def get(self):
        return {place}

    property = property(get)

    def forward(self, x, pause):
        helper({state}, 0)
        if x:
            {write}
        before = int({read})
        pause()
        return before, int({read})
"""


@st.composite
def models(draw):
    state, (keep, place) = draw(st.sampled_from(list(STATES))), draw(st.sampled_from(list(PLACES.items())))
    (writes, read), (statement, name) = STATES[state], draw(st.sampled_from(WAYS))
    write = draw(st.sampled_from(writes))
    return SOURCE.format(
        helper=write.format("given"),
        keep=keep.format(state),
        place=place,
        state=state,
        write=statement.format(write=write.format(name.format(place=place)), place=place),
        read=read.format(place),
    )


def somebody_waits():
    return ftsafe.stats()["locks"]["the model"]["waiters"]


@settings(max_examples=120 * EFFORT)
@given(models(), st.integers(0, 2), st.sampled_from([0, 1]))
def test_a_call_never_sees_a_write_that_overlaps_it(source, earlier_reads, first_writes):
    namespace = {"__name__": "application"}
    exec(source, namespace)
    model, has_paused = ftsafe.share(namespace["Model"]()), threading.Event()
    for _ in range(earlier_reads):
        model(0, int)
    second = spawn(lambda: has_paused.wait(LIMIT) and model(2, int))

    def pause():
        has_paused.set()
        wait_until(lambda: second.done() or somebody_waits())

    assert model(first_writes, pause) == (first_writes, first_writes)
    assert second.result(LIMIT) == (2, 2)
