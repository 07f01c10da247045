"""Greenlets share a thread, and each is a request of its own."""

import pytest

from support import run_program

pytestmark = pytest.mark.every_stack

SET_UP = """
import accelerate, torch, transformers, ftsafe
from ftsafe.stress.scenarios._sharing import WORDS, word_tokenizer

class Stateful(transformers.PreTrainedModel):
    config_class = transformers.PretrainedConfig

    def forward(self, x):
        self.x = x
        switch()
        return self.x

class Yielding(transformers.PreTrainedTokenizerFast):
    def set_truncation_and_padding(self, *args, **kwargs):
        super().set_truncation_and_padding(*args, **kwargs)
        switch()

model, tokenizer = Stateful(transformers.PretrainedConfig()), word_tokenizer(Yielding)

def encode(length):
    return len(tokenizer(WORDS, truncation=True, max_length=length).input_ids)

def build(dtype):
    with ftsafe.default_dtype(dtype), accelerate.init_empty_weights():
        switch()
        weight = torch.nn.Linear(1, 1).weight
    switch()
    return weight.dtype, weight.is_meta, torch.ones(1).dtype

def is_meta(size):
    return torch.nn.Linear(size, size).weight.is_meta

JOBS = [(encode, 2), (encode, 5), (build, torch.float64), (build, torch.bfloat16), (is_meta, 1)]
ALONE = [2, 5, (torch.float64, True, torch.float32), (torch.bfloat16, True, torch.float32), False]
"""


@pytest.mark.parametrize(
    "order", ["import ftsafe.auto\n{patch}", "{patch}\nimport ftsafe.auto"], ids=["before", "after"]
)
def test_under_gevent_each_request_gets_its_own_result(order):
    pytest.importorskip("gevent", reason="gevent has no free-threaded wheels")
    start = order.format(patch="import gevent.monkey; gevent.monkey.patch_all()")
    run_program(f"""{start}
switch = lambda: gevent.sleep(0)
{SET_UP}
def swap(value):
    with ftsafe.exclusive(model):
        return model(value)

jobs = [gevent.spawn(*job) for job in [*JOBS, (model, 1), (swap, 2), (model, 3)]]
assert (found := [job.get(timeout=30) for job in jobs]) == [*ALONE, 1, 2, 3], found
""")


def test_bare_greenlets_keep_their_own_options_and_blocks():
    pytest.importorskip("greenlet")
    run_program(f"""
import ftsafe.auto, greenlet
main = greenlet.getcurrent()
switch = main.switch
{SET_UP}
found = {{}}
runs = [greenlet.greenlet(lambda n=n, job=job: found.update({{n: job[0](job[1])}})) for n, job in enumerate(JOBS)]
while runs := [run for run in runs if not run.dead]:
    for run in runs:
        run.switch()
assert [found[n] for n in sorted(found)] == ALONE, found
""")
