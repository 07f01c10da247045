"""What stock frees at once, ftsafe frees at once. A retry after running out of memory cannot wait for the collector."""

import pytest

pytestmark = [pytest.mark.every_stack, pytest.mark.slow, pytest.mark.timeout(180)]

PROGRAM = """
import asyncio, contextlib, gc, threading, weakref
from concurrent import futures
import accelerate, torch, transformers

made = []

def tensor():
    made.append(weakref.ref(new := torch.ones(1)))
    return new

def fail(*_):
    held = tensor()
    raise MemoryError

class Model(transformers.PreTrainedModel):
    config_class = transformers.PretrainedConfig
    def __init__(self, config):
        super().__init__(config)
        if hasattr(config, "fails"):
            fail()
    def forward(self, work):
        return work()
    def generate(self, work):
        return work()

class Tokenizer(transformers.ByT5Tokenizer):
    def _tokenize(self, text):
        return fail()

def settle():
    # Without the GIL, an object that another thread let go of is freed when its own thread next runs.
    for _ in range(8):
        pool.submit(lambda: sum(number for number in range(9))).result()

def as_they_come():
    completed = futures.as_completed([pool.submit(tensor) for _ in range(3)])
    next(completed), next(completed)
    settle()
    see(sum(each() is None for each in made))

def joined():
    (thread := threading.Thread(target=lambda held: None, args=[tensor()])).start()
    thread.join()

async def in_a_task():
    with contextlib.suppress(MemoryError):
        await asyncio.to_thread(fail)

def inside(block):
    def run(work):
        with block():
            work()
    return run

model, tokenizer, pool = Model(transformers.PretrainedConfig()), Tokenizer(), futures.ThreadPoolExecutor(1)
places = [
    model,
    model.generate,
    inside(accelerate.init_empty_weights),
    inside(lambda: default_dtype(torch.bfloat16)),
    inside(lambda: accelerate.utils.patch_environment(colour="red")),
    inside(lambda: torch.autocast("cpu")),
]
works = [
    fail,
    as_they_come,
    joined,
    lambda: pool.submit(fail).result(),
    lambda: pool.submit(fail).exception(),
    lambda: list(pool.map(fail, [1])),
    lambda: futures.wait([pool.submit(fail)]),
    lambda: asyncio.run(in_a_task()),
    lambda: tokenizer("a"),
    lambda: Model._from_config(transformers.PretrainedConfig(fails=True), dtype=torch.float16),
]
gc.disable()
try:
    for where, place in enumerate(places):
        for what, work in enumerate(works):
            with contextlib.suppress(MemoryError):
                place(work)
            settle()
            see(where, what, [each() is None for each in made])
            made.clear()
finally:
    gc.enable()
    pool.shutdown()
"""


def test_a_failure_or_a_finished_future_keeps_nothing_alive(same_as_stock):
    assert len(same_as_stock(PROGRAM)) > 60
