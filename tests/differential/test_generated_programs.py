"""Generated programs see the same values, types, exceptions and freed objects with and without ftsafe.

`see`, `attempt`, `midway`, `together` and `default_dtype` are given to each program by `interpreter.py`.
"""

from textwrap import indent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import EFFORT

pytestmark = [pytest.mark.every_stack, pytest.mark.timeout(180 * EFFORT), pytest.mark.slow]
generated = settings(max_examples=80 * EFFORT)

IMPORTS = """
import asyncio, contextlib, copy, functools, gc, inspect, os, pickle, threading, weakref
from concurrent.futures import ThreadPoolExecutor
import accelerate, cloudpickle, dill, numpy, tokenizers, torch, transformers
from torch import nn

lock, finalized = threading.Lock(), []

def on_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
"""
COPIES = [
    "copy.copy(it)",
    "copy.deepcopy(it)",
    "pickle.loads(pickle.dumps(it))",
    "dill.loads(dill.dumps(it, recurse=True))",
    "cloudpickle.loads(cloudpickle.dumps(it))",
]


def one_of(*choices):
    return st.sampled_from(choices)


def with_a_class(draw, prelude, definition, steps):
    """A program that defines `It`, at the top or in a function, runs `steps` on `it`, and then lets go of both."""
    is_local = draw(st.booleans())
    body = [definition * is_local, *steps, "return [weakref.ref(each) for each in (it, It, *owned(it))]"]
    ending = "alive = main()\ngc.collect()\nsee([each() is None for each in alive], finalized)"
    main = "def main():\n" + indent("\n".join(body), "    ")
    return "\n".join([IMPORTS, prelude, definition * (not is_local), main, ending])


MODEL_PRELUDE = """
class Touchy:
    def __eq__(self, other): raise RuntimeError("compared")
    def __bool__(self): raise RuntimeError("tested")
    def __getattr__(self, name): raise RuntimeError("inspected")

def owned(model):
    return list(model.parameters())

def passing_on(function):
    return lambda *args, **kwargs: function(*args, **kwargs)

def finished(result):
    async def collect():
        return [each async for each in result] if inspect.isasyncgen(result) else await result
    if inspect.isasyncgen(result) or inspect.iscoroutine(result):
        return asyncio.run(collect())
    return list(result) if inspect.isgenerator(result) else result

def looks(f):
    tests = (inspect.isfunction, inspect.ismethod, inspect.iscoroutinefunction, inspect.isgeneratorfunction)
    parameters = str(inspect.signature(f)), inspect.getfullargspec(f)[:6], f.__defaults__, f.__code__.co_argcount
    kind = [test(f) for test in (*tests, inspect.isasyncgenfunction)]
    return kind, parameters, f.__name__, f.__doc__, inspect.getsource(f)

class Plain(nn.Module):
    def decode(self, x):
        return x + 1

class Strict(type):
    def __setattr__(kind, name, value):
        if name.startswith(('generate', 'encode', 'decode', 'get_')):
            raise TypeError("methods are final")
        super().__setattr__(name, value)

X = torch.tensor([0.5, -2.0])
"""
NAMES = ("generate", "generate_reply", "encode", "decode", "get_text_features", "forward")
PARAMETERS = (
    "x, scale=2, **options",
    "x, /, scale=2, *, lora_scale=None, **options",
    "x, scale=2, *more, **options",
    "x: torch.Tensor, scale: int = 2, lora_scale=1.0, debug_io=False",
)
OPTIONS = (
    *("lora_scale", "attention_kwargs", "debug_io", "is_causal", "generation_config", "assistant_model", "labels"),
    *("cache_implementation", "speculation_type", "output_attentions", "adapter_names", "module", "self", "target"),
)
VALUES = ("X", "numpy.ones(3)", "[[]]", "{'scale': X}", "Touchy()", "None", "2", "'static'", "iter([1])", "It")
BODIES = (
    "",
    "with lock: self.calls += 1",
    "if scale == 3: raise LookupError(scale)",
    "x = on_a_thread(lambda: self.layer(x))",
    "x = self(x) if scale == 3 else x",
)
KINDS = (
    *("", "async", "generator", "async generator", "@staticmethod", "@classmethod"),
    *("@torch.no_grad()", "@passing_on", "@functools.singledispatchmethod"),
)


@st.composite
def methods(draw, name):
    kind = "" if name == "forward" else draw(one_of(*KINDS))
    has_self = kind not in ("@staticmethod", "@classmethod")
    first = {"@staticmethod": "", "@classmethod": "kind, "}.get(kind, "self, ")
    body = draw(one_of(*BODIES)) if has_self else ""
    lines = [
        kind * kind.startswith("@"),
        f"{'async ' * kind.startswith('async')}def {name}({first}{draw(one_of(*PARAMETERS))}):",
        '    "Its manual."',
        "    midway()",
        f"    {body}",
        f"    {'yield' if kind.endswith('generator') else 'return'} {'self.layer(x)' if has_self else 'x'} * scale",
    ]
    return "\n".join(lines)


@st.composite
def model_calls(draw, names):
    name = draw(one_of(*names))
    forms = [f"it.{name}(", f"It.{name}(it, ", f"functools.partial(it.{name})(", "it("]
    arguments = [draw(one_of("X", "X, 3", "x=X", "X, scale=3", "X, 2, 1", "X, x=X"))]
    options = draw(st.dictionaries(one_of(*OPTIONS), one_of(*VALUES), max_size=2))
    arguments += [f"{option}={value}" for option, value in options.items()]
    return f"lambda: finished({draw(one_of(*forms))}{', '.join(arguments)}))"


@st.composite
def model_programs(draw):
    names = sorted({"forward", *draw(st.lists(one_of(*NAMES), min_size=1, max_size=3))})
    layer = draw(one_of("", "nn.utils.parametrizations.weight_norm", "nn.Sequential"))
    members = [
        "config_class, calls = transformers.PretrainedConfig, 0",
        "def __init__(self):\n    super().__init__(transformers.PretrainedConfig())",
        f"    self.layer = {layer}(nn.Linear(2, 2))",
        *(draw(methods(name)) for name in names),
        draw(one_of("", "generate_too = forward", "get_own_features = Plain.decode")),
        draw(one_of("", "def __del__(self):\n    finalized.append(self.calls)")),
    ]
    bases = draw(one_of("", ", Plain", ", transformers.GenerationMixin", ", metaclass=Strict"))
    definition = f"class It(transformers.PreTrainedModel{bases}):\n" + indent("\n".join(members), "    ")
    calls, members = model_calls(names), one_of(*names, "generate_too", "get_own_features")
    step = st.one_of(
        st.builds("attempt({})".format, calls),
        st.builds("together({}, {})".format, calls, calls),
        st.builds("attempt(lambda: (looks(it.{0}), looks(It.{0}), type(vars(It)['{0}'])))".format, members),
        st.builds("attempt(lambda: pickle.loads(pickle.dumps(It.{0})) is It.{0})".format, members),
        st.builds("attempt(lambda: (lambda it: finished(it.{}(X)))({}))".format, members, one_of(*COPIES)),
    )
    steps = ["it = It()", *draw(st.lists(step, min_size=1, max_size=5)), "see(it.calls, sorted(vars(it)))"]
    return with_a_class(draw, MODEL_PRELUDE, definition, steps)


@generated
@given(model_programs())
def test_model_subclasses(same_as_stock, program):
    same_as_stock(program)


TOKENIZER_PRELUDE = """
def owned(tokenizer):
    return []

def backend():
    words = ["<pad>", "<unk>", "eng", "fra", *"abcdef"]
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return made

def marking(word, number):
    return tokenizers.processors.TemplateProcessing(f"{word} $A", special_tokens=[(word, number)])

TEXT, known = "a B c <pad> d new", {}
"""
STATE = (
    "",
    "with lock: self.calls += 1",
    "with lock: self.slot += 1",
    "with lock: known[id(self)] = known.get(id(self), 0) + 1",
    "with lock: vars(self)['calls'] = self.calls + 1",
    "self.log.append(1)",
    "self.count()",
    "self.add_tokens(['new'])",
)
CALLS = (
    "return super().__call__(text, **options)",
    "return on_a_thread(lambda: super(type(self), self).__call__(text, **options))",
    "self.padding_side = 'left'\ntry:\n    return super().__call__(text, **options)\n"
    "finally:\n    self.padding_side = 'right'",
    "return super().__call__(text, **options), self.encode('a b c', truncation=True, max_length=2)",
)
FAST_MEMBERS = (
    "",
    "def _switch_to_input_mode(self):\n    self._tokenizer.post_processor = marking('eng', 2)\n"
    "def _switch_to_target_mode(self):\n    self._tokenizer.post_processor = marking('fra', 3)",
    "def raw(self, text):\n    backend = self.backend_tokenizer\n"
    "    backend.no_padding(), backend.enable_truncation(3)\n"
    "    backend.encode_special_tokens = False\n    midway()\n    return backend.encode_batch([text])[0].ids",
    "def raw(self, text):\n    self._tokenizer.normalizer = tokenizers.normalizers.Lowercase()\n    try:\n"
    "        return self._encode_plus(text)\n    finally:\n        self._tokenizer.normalizer = None",
)
PYTHON_MEMBERS = (
    "",
    "mode = 'eng'\ndef _switch_to_input_mode(self):\n    self.mode = 'eng'\n"
    "def _switch_to_target_mode(self):\n    self.mode = 'fra'",
)
ENCODINGS = (
    "it(TEXT)",
    "it([TEXT, 'a'], padding=True)",
    "it(TEXT, truncation=True, max_length=3)",
    "it(TEXT, padding='max_length', max_length=9)",
    "it(TEXT, split_special_tokens=True)",
    "it(None, text_target=TEXT)",
    "it(3)",
    "it.encode(TEXT, truncation=True, max_length=4)",
    "it.tokenize(TEXT)",
    "it.decode([4, 5, 0])",
    "it.raw(TEXT)",
)


@st.composite
def tokenizer_programs(draw):
    if draw(st.booleans()):
        base, arguments = "PreTrainedTokenizerFast", "tokenizer_object=backend(), pad_token='<pad>'"
        pausing = "def {0}(self, *a, **k):\n    super().{0}(*a, **k)\n    midway()".format("set_truncation_and_padding")
        own = draw(one_of(*FAST_MEMBERS))
    else:
        base, arguments = "ByT5Tokenizer", "extra_ids=0"
        pausing = (
            "def _tokenize(self, text):\n    midway()\n    return super()._tokenize(getattr(self, 'mode', '') + text)"
        )
        own = draw(one_of(*PYTHON_MEMBERS))
    call = f"{draw(one_of(*STATE))}\n{draw(one_of(*CALLS))}"
    members = [
        "__slots__, calls = ('slot',), 0",
        "def count(self):\n    with lock:\n        self.calls += 1",
        draw(one_of("", *["def __call__(self, text, **options):\n" + indent(call, "    ")] * 3)),
        draw(one_of("", "def __del__(self):\n    finalized.append(self.calls)")),
        pausing,
        own,
    ]
    definition = f"class It(transformers.{base}):\n" + indent("\n".join(members), "    ")
    encodings = one_of(*ENCODINGS)
    step = st.one_of(
        st.builds("attempt(lambda: {})".format, encodings),
        *[st.builds("together(lambda: {}, lambda: {})".format, encodings, encodings)] * 2,
        st.builds("attempt(lambda: (lambda it: {})({}))".format, encodings, one_of(*COPIES)),
    )
    # One call first, so that what a subclass sets up on first use is the same in either order of the others.
    steps = [
        f"it = It({arguments})",
        "it.log, it.slot = [], 0",
        "see(it(TEXT))",
        *draw(st.lists(step, min_size=1, max_size=5)),
    ]
    steps += ["see(it.calls, it.log, it.slot, known.get(id(it)), len(it), sorted(vars(it)))"]
    return with_a_class(draw, TOKENIZER_PRELUDE, definition, steps)


@generated
@given(tokenizer_programs())
def test_tokenizer_subclasses(same_as_stock, program):
    same_as_stock(program)


BLOCK_PRELUDE = """
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
no_init_weights = getattr(transformers, "initialization", transformers.modeling_utils).no_init_weights

class Model(transformers.PreTrainedModel):
    config_class = transformers.PretrainedConfig
    def __init__(self, config):
        super().__init__(config)
        self.made = state()

with torch.device("cpu"):
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))

def state():
    layer, marked = nn.BatchNorm1d(1), torch.zeros(1, device="cpu")
    nn.init.constant_(marked, 7), nn.init.uniform_(marked, 3, 3)
    return [
        (layer.weight.device, layer.weight.dtype, layer.running_mean.device, marked, torch.Tensor([0.1])),
        (torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        (os.environ.get("COLOUR"), Model in torch.serialization.get_safe_globals(), normed.weight is normed.weight),
        (torch.backends.cuda.math_sdp_enabled(), torch.backends.cudnn.enabled, torch.is_anomaly_enabled()),
    ]
"""
BLOCKS = (
    *(f"accelerate.init_empty_weights(include_buffers={flag})" for flag in (False, True)),
    *(f"default_dtype(torch.{name})" for name in ("bfloat16", "float32", "float64")),
    *(f"accelerate.utils.patch_environment(colour='{colour}')" for colour in ("red", "blue")),
    *(f"sdpa_kernel(SDPBackend.{name})" for name in ("MATH", "FLASH_ATTENTION")),
    *("no_init_weights()", "torch.device('meta')", "torch.no_grad()", "torch.autocast('cpu')", "parametrize.cached()"),
    *("torch.backends.cudnn.flags(enabled=False)", "torch.autograd.set_detect_anomaly(True)"),
)
FORMS = (
    "with {block}:\n{inner}",
    "with contextlib.ExitStack() as stack:\n    stack.enter_context({block})\n{inner}",
    "with contextlib.suppress(KeyError), {block}:\n{inner}\n    raise KeyError",
    "def steps():\n    with {block}:\n        yield\n        yield\nfor _ in steps():\n{inner}",
    "def steps():\n    with {block}:\n        yield\n"
    "with contextlib.closing(steps()) as half:\n    next(half)\n{inner}",
    "def work():\n{inner}\nwith {block}:\n    on_a_thread(work)",
    "def work():\n{inner}\nwith {block}:\n    (thread := threading.Thread(target=work)).start(), thread.join()",
    "def work():\n{inner}\nasync def task():\n    with {block}:\n        await asyncio.sleep(0)\n"
    "        see(state())\n        await asyncio.to_thread(work)\non_a_thread(lambda: asyncio.run(task()))",
)
LEAVES = (
    "see(state())",
    "attempt(lambda: Model._from_config(transformers.PretrainedConfig(), dtype=torch.float16).made)",
    "with torch.serialization.safe_globals([Model]):\n    see(on_a_thread(state))",
)


def nested(inner):
    def block(form, opened, parts):
        if "yield" in form and opened.startswith("default_dtype"):  # ftsafe's own blocks stay inside a generator
            form = FORMS[0]
        return form.format(block=opened, inner=indent("\n".join(parts), "    ")) + "\nsee(state())"

    return st.builds(block, one_of(*FORMS), one_of(*BLOCKS), st.lists(inner, min_size=1, max_size=2))


@generated
@given(nested(st.recursive(one_of(*LEAVES), nested, max_leaves=3)))
def test_nested_blocks(same_as_stock, program):
    same_as_stock(IMPORTS + BLOCK_PRELUDE + program)


def test_a_difference_is_noticed(same_as_stock):
    with pytest.raises(AssertionError):
        same_as_stock("import sys; see('ftsafe._patching.registry' in sys.modules)")
