"""The shims and facts for other packages, with the correct programs that they are most likely to break."""

import copy
import dis
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ftsafe
from ftsafe.stress.models import tiny_llama
from ftsafe.stress.scenarios._sharing import word_tokenizer
from support import unordered


@pytest.fixture(params=["stock", "shims"])
def side(request):
    with ftsafe.patched(only=None if request.param == "shims" else []):
        yield


def test_a_truncate_block_nests_reaches_its_workers_and_copies_and_ends(side, tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    tiny_llama().model.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    model = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu", truncate_dim=16)

    def width(model=model):
        return len(model.encode("quick fox"))

    with model.truncate_embeddings(8), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), model.truncate_embeddings(None):
            assert width() == 32
            raise KeyError
        assert width() == pool.submit(width).result() == 8
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert (width(), *map(width, copies)) == (16, 8, 8)
    model.truncate_dim = 4
    assert unordered(width) == [4]

    class WithAProperty(type(model)):
        truncate_dim = property(lambda self: self.kept, lambda self, value: setattr(self, "kept", value))

    other = WithAProperty(str(tmp_path), device="cpu")
    with other.truncate_embeddings(2):
        assert width(other) == 2
    assert width(other) == 32


def test_dill_finds_the_same_globals_and_its_capture_still_captures(side, capsys):
    dill = pytest.importorskip("dill")
    before = dis.dis, dill.temp.capture
    assert sorted(dill.detect.nestedglobals(lambda: (sys, lambda: torch))) == ["sys", "torch"]
    with dill.temp.capture() as text:
        print("mine")
    assert (text.getvalue(), capsys.readouterr().out, (dis.dis, dill.temp.capture)) == ("mine\n", "", before)


class Packed(torch.nn.Parameter):
    pass


class Repointing(torch.nn.Module):
    """As an 8-bit layer does in each call."""

    def __init__(self, is_transposed):
        super().__init__()
        self.weight = Packed(torch.rand(2, 2), requires_grad=False)
        self.views = [self.weight.data.t() if is_transposed else self.weight.data, self.weight.data]

    def forward(self, number):
        view = self.views[number % 2]
        self.weight.data = view
        return self.weight.sum()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_pointing_a_weight_at_its_own_memory_takes_no_turn(is_transposed, shims):
    layer = Repointing(is_transposed)
    unordered(*(lambda number=number: layer(number) for number in range(4)))
    turns = [turn for each in ftsafe.stats()["models"] if each["model"] == "Repointing" for turn in each["turns"]]
    assert bool(turns) == is_transposed
