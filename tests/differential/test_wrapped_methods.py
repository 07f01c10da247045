"""A wrapped method passes for the user's own, in the ways that generated programs do not reach."""

import sys
from importlib.util import find_spec

import pytest

from support import run_program

pytestmark = pytest.mark.every_stack

MODEL = """
import torch, transformers
from torch import nn

def activation(x):
    return x.relu()

def make():
    def tripled(x):
        return x * 3

    class Tower(nn.Module):
        def encode(self, x: torch.Tensor, shift: float = 1.0) -> torch.Tensor:
            return tripled(activation(x + shift))

        def forward(self, x):
            return self.encode(x)

    class Published(Tower, transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self):
            transformers.PreTrainedModel.__init__(self, transformers.PretrainedConfig())

        def encode(self, x, shift=2.0):
            return super().encode(x, shift)

    return Tower, Published

(Tower, Published), X = make(), torch.tensor([-9.0, 1.0])
"""
TOKENIZER = """
import tokenizers, transformers

class Lowercasing(transformers.PreTrainedTokenizerFast):
    prefix = ""

    def __call__(self, text, **options):
        return super().__call__(self.prefix + text.lower(), **options)

class Counting(Lowercasing):
    calls = 0

    def __call__(self, text, **options):
        self.calls += 1
        return super().__call__(text, **options)

def make(kind):
    return kind(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?")))
"""


def test_torchscript_finds_a_methods_globals_closure_and_defaults(same_as_stock):
    program = "see(torch.jit.script(Tower())(X) if hasattr(torch.jit, 'script') else Tower()(X))"
    assert same_as_stock(MODEL + program)[0][1][2] == [0, 6]


def test_dynamo_traces_through_super_in_one_graph(same_as_stock):
    program = """
model = Published()
for function in (model.encode, lambda x: model.encode(x, shift=2.0)):
    see(torch.compile(function, fullgraph=True, backend="eager")(X))
"""
    assert [seen[1][2] for seen in same_as_stock(MODEL + program)] == [[0, 9]] * 2


def test_defaults_can_be_changed_and_methods_mocked(same_as_stock):
    program = """
from unittest import mock
Published.encode.__defaults__ = (0.0,)
see(Published().encode(X))
with mock.patch.object(Published, "encode", autospec=True, return_value=7):
    attempt(lambda: Published().encode(X))
    attempt(lambda: Published().encode())
"""
    assert same_as_stock(MODEL + program)[0][1][2] == [0, 3]


def test_the_fingerprint_of_a_scripts_tokenizer_is_stocks(same_as_stock):
    if not find_spec("datasets"):
        pytest.skip("the current pyarrow, which datasets needs, does not install on Python 3.13t")
    program = """
import sys
from datasets.fingerprint import Hasher
del sys.modules["program"]  # so that its classes are pickled by value, as a script's are
plain, own, counting = make(transformers.PreTrainedTokenizerFast), make(Lowercasing), make(Counting)
for tokenizer in (plain, own):
    tokenizer("a")
    see(Hasher.hash(tokenizer), Hasher.hash(tokenizer.encode))
before = Hasher.hash(counting)
make(Counting)("a"), transformers.ByT5Tokenizer()("a")
see(Hasher.hash(counting) == before)
"""
    assert same_as_stock(TOKENIZER + program)[-1] == ["tuple", "True"]


no_dill = pytest.mark.skipif(sys.version_info >= (3, 15), reason="stock dill cannot pickle code on Python 3.15")


@pytest.mark.slow
@no_dill
def test_a_scripts_classes_unpickle_where_there_is_no_ftsafe(tmp_path):
    dump = f"""
import cloudpickle, dill
for library, options in [(cloudpickle, {{}}), (dill, {{"recurse": True}})]:
    with open({str(tmp_path)!r} + "/" + library.__name__, "wb") as file:
        library.dump((model, make(Counting)), file, **options)
"""
    run_program(f"import ftsafe.auto\n{MODEL}\nmodel = Published()\n{TOKENIZER}{dump}")
    assert (
        run_program(f"""
        import glob, pickle, sys, torch
        sys.modules["ftsafe"] = None
        for path in glob.glob({str(tmp_path)!r} + "/*"):
            model, tokenizer = pickle.load(open(path, "rb"))
            print(model.encode(torch.ones(1)).item(), tokenizer("A").input_ids, tokenizer.calls)
    """).splitlines()
        == ["9.0 [1] 1"] * 2
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "copy", ["cloudpickle.dumps(Published)", pytest.param("dill.dumps(Published, recurse=True)", marks=no_dill)]
)
def test_a_class_that_was_pickled_by_value_is_still_intercepted_until_uninstall(copy):
    assert (
        run_program(f"""
import cloudpickle, dill, pickle, ftsafe.auto
import transformers

class Published(transformers.PreTrainedModel):
    def encode(self):
        from ftsafe._models.calls import models
        return len(models.holders) > 0

model = pickle.loads({copy})(transformers.PretrainedConfig())
print(model.encode())
ftsafe.uninstall()
print(model.encode())
""")
        == "True\nFalse"
    )


def test_a_function_that_a_local_class_borrows_still_pickles(same_as_stock):
    assert same_as_stock("""
import pickle, transformers

def encode(self, x):
    return x + 1

def make():
    class Local(transformers.PreTrainedModel):
        decode = encode
    return Local

see(pickle.loads(pickle.dumps(make().decode)) is encode)
""") == [["tuple", "True"]]


def test_an_alias_of_a_wrapped_method_is_still_that_method(same_as_stock):
    program = """
import pickle, transformers

class Mixin:
    def decode(self):
        return 1

    unpack = decode

def make():
    class Local(transformers.PreTrainedModel, Mixin):
        get_own_features = helper = Mixin.decode

    return Local

Local = make()
for alias in (Mixin.unpack, Local.get_own_features, Local.helper):
    see(pickle.loads(pickle.dumps(alias)) is alias is Mixin.decode)
"""
    assert same_as_stock(program) == [["tuple", "True"]] * 3
