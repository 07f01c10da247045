"""`freeze` cannot be undone, so each program has a process of its own."""

import sys
import textwrap
import threading

import pytest
from torch import nn

import ftsafe
from support import FREE_THREADED, run_python

CAN_FREEZE = FREE_THREADED and sys.version_info[:2] == (3, 14)
where_it_works = pytest.mark.skipif(not CAN_FREEZE, reason="it needs CPython 3.14t")
START = """
import ftsafe.auto
import gc, socket, sys, threading, warnings, weakref
import torch
from torch import nn
import ftsafe
from ftsafe.stress.models import tiny_llama, token_ids

warnings.simplefilter("error", ftsafe.FtsafeWarning)
torch.set_grad_enabled(False)
"""


def run(source, folder):
    done = run_python("-c", START + textwrap.dedent(source), cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr


@where_it_works
def test_code_and_constants_are_frozen_and_a_frozen_model_serves_and_changes_as_before(tmp_path):
    source = """
        import copy, dis, pickle
        from concurrent.futures import ThreadPoolExecutor
        from transformers import LlamaForCausalLM

        tiny_llama().save_pretrained("model")
        model, other, ids = LlamaForCausalLM.from_pretrained("model"), tiny_llama(), token_ids(0)  # with a progress bar
        other.lm_head.weight.add_(1)
        versions = [copy.deepcopy(each.state_dict()) for each in (other, model)]
        expected = [each(ids).logits for each in (other, model)]
        assert ftsafe.freeze(model) is True and ftsafe.freeze() is True
        attention = model.model.layers[0].self_attn
        frozen = [nn.Linear, nn.Linear.forward, torch.nn.functional, torch.cat, type(attention), attention.scaling]
        assert all(map(sys._is_immortal, frozen))
        assert not any(map(sys._is_immortal, [model, attention, model.config, model.lm_head.weight, sys.stdout]))

        with ThreadPoolExecutor(3) as pool:
            answers = [pool.submit(lambda: model(ids).logits) for _ in range(60)]
            for weights in versions * 3:
                model.load_state_dict(weights)
        assert all(any(map(each.result().equal, expected)) for each in answers)
        assert pickle.loads(pickle.dumps(model))(ids).logits.equal(expected[1])

        def method_call(counter):
            return counter.total()

        counter = __import__("collections").Counter()
        for _ in range(100):
            method_call(counter)
        assert any("METHOD" in each.opname for each in dis.get_instructions(method_call, adaptive=True))
    """
    run(source, tmp_path)


@where_it_works
def test_what_is_replaced_or_dropped_is_freed_and_closed(tmp_path):
    source = """
        import functools, mmap, transformers

        closed = []

        class Resource:
            def __del__(self):
                closed.append(True)

        def holding(resource):
            return functools.wraps(nn.Tanh.forward)(lambda self, x: resource and x)

        model = tiny_llama()
        model.log, model.peer, model.both = open("log", "w"), socket.socket(), (Resource(), 1.5)
        model.config.resource, model.later, model.blob = Resource(), ([],), bytes(10_000)
        model.log.write("dropped")
        stock, nn.Tanh.forward = nn.Tanh.forward, holding(Resource())
        transformers.a_callback = torch.no_grad()(Resource().__repr__)
        sys.stdout, torch.a_table = open("out", "w"), {}
        print("rebound")
        torch.a_map = (mmap.mmap(-1, 4096),)
        model(token_ids(0))
        assert ftsafe.freeze(model) and not sys._is_immortal(model.blob)

        weight = weakref.ref(model.lm_head.weight)
        model.load_state_dict(tiny_llama().state_dict(), assign=True)
        assert weight() is None
        weight, model.lm_head = weakref.ref(model.lm_head.weight), nn.Linear(32, 2)
        assert weight() is None

        model.later[0].append(Resource())
        torch.a_table["later"] = Resource()
        model.model.norm.register_forward_hook(lambda *_, held=(model, Resource()): None)
        left = [weakref.ref(each) for each in (model, model.peer, model.model.norm.weight, *torch.a_map)]
        nn.Tanh.forward, sys.stdout = stock, sys.__stdout__
        del model, transformers.a_callback, torch.a_table, torch.a_map
        gc.collect()
        assert [each() for each in left] == [None] * 4 and len(closed) == 7, (left, closed)
        assert open("out").read() == "rebound\\n"
    """
    run(source, tmp_path)


@where_it_works
def test_files_that_are_left_open_are_flushed_at_exit(tmp_path):
    source = """
        class Own(nn.Linear):
            def forward(self, x):
                return x

        model = nn.Sequential(Own(2, 2))
        before = open("before", "w")
        nn.Linear.patched = lambda self: before
        assert ftsafe.freeze(model)
        after, model.log = open("after", "w"), open("attribute", "w")
        for file in (before, after, model.log):
            file.write("kept")
    """
    run(source, tmp_path)
    assert [(tmp_path / name).read_text() for name in ("before", "after", "attribute")] == ["kept"] * 3


@pytest.mark.every_stack
def test_it_does_nothing_and_says_why_beside_a_thread_or_on_another_interpreter():
    end = threading.Event()
    threading.Thread(target=end.wait, name="early bird", daemon=True).start()
    reason = "other threads are running .*early bird" if CAN_FREEZE else "tested only" if FREE_THREADED else "GIL is on"
    count = sys.getrefcount(nn.Tanh.forward)
    try:
        with pytest.warns(ftsafe.FtsafeWarning, match=reason) as warned:
            assert ftsafe.freeze(nn.Tanh()) is False
    finally:
        end.set()
    assert warned[0].filename == __file__ and abs(sys.getrefcount(nn.Tanh.forward) - count) < 100


@pytest.mark.parametrize(("given", "named"), [("gpt2", "this str"), (None, "this NoneType"), (nn.Tanh, "class Tanh")])
def test_what_is_no_model_is_refused(given, named):
    with pytest.raises(TypeError, match=named):
        ftsafe.freeze(given)
