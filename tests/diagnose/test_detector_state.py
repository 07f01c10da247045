"""What the detector watches: each kind of race, beside the correct programs that look most like it."""

import copy
import functools
import gc
import os
import pickle
import random
import threading
import weakref
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers
from torch import nn

import ftsafe
from ftsafe.stress.models import tiny_llama, token_ids
from ftsafe.stress.scenarios._sharing import WORDS, rope_llama, word_tokenizer
from support import unordered

pytestmark = pytest.mark.every_stack
IDS = token_ids(0)


@pytest.fixture(params=["stock", "shims"])
def app(request, races):
    with ftsafe.patched(only=None if request.param == "shims" else []):
        yield SimpleNamespace(
            model=tiny_llama(), tokenizer=word_tokenizer(), lock=threading.Lock(), is_shimmed=request.param == "shims"
        )


def generate(app, **options):
    return app.model.generate(IDS, max_new_tokens=2, **options)


def set_length(app):
    app.model.generation_config.max_new_tokens = 3


def set_config(app):
    app.model.config.use_cache = False


def set_side(app):
    app.tokenizer.padding_side = "left"


def set_pad_token(app):
    app.tokenizer.pad_token = "</s>"


def replace_layer(app):
    app.model.model.layers[0] = copy.deepcopy(app.model.model.layers[0])


def copy_data(app):
    for weight in app.model.parameters():
        weight.data.copy_(torch.ones_like(weight))


def add_in_place(app):
    app.model.lm_head.weight.data += 1 if app else 2


def set_a_row(app):
    with torch.no_grad():
        app.model.model.layers[-1].mlp.up_proj.weight[0] = 0


def replace_data(app):
    app.model.lm_head.weight.data = torch.zeros_like(app.model.lm_head.weight)


def take_a_step(app):
    app.model.lm_head.weight.grad = torch.ones_like(app.model.lm_head.weight)
    torch.optim.SGD(app.model.parameters(), lr=0.1).step()


MENDED = {
    lambda app: app.model.train(): ".training",
    lambda app: app.model.double(): ".weight",
    lambda app: app.model.load_state_dict(app.model.state_dict()): ".weight",
}
CHANGES = [
    (set_length, "GenerationConfig.max_new_tokens", "Pass `max_new_tokens=...`"),
    (lambda app: app.model.generation_config.update(min_length=1), "GenerationConfig.min_length", "Pass `min_length"),
    (set_config, "LlamaConfig.use_cache", "Pass `use_cache=...`"),
    (set_side, ".padding_side", "Pass `padding_side=...`"),
    (set_pad_token, ".pad_token", "per_thread(tokenizer)"),
    (lambda app: app.tokenizer.add_tokens(["cat"]), "the vocabulary of", "per_thread(tokenizer)"),
    *((change, state, "exclusive") for change, state in MENDED.items()),
    (replace_layer, "ModuleList.0", "exclusive"),
    (lambda app: app.model.state_dict()["lm_head.weight"].mul_(2), "Linear.weight", "exclusive"),
    (lambda app: nn.init.zeros_(app.model.lm_head.weight), "Linear.weight", "exclusive"),
    *((change, ".weight", "exclusive") for change in (copy_data, add_in_place, set_a_row, replace_data, take_a_step)),
]


@pytest.mark.parametrize(
    ("app", "is_first"),
    [
        ("stock", True),
        ("shims", False),
        pytest.param("stock", False, marks=pytest.mark.slow),
        pytest.param("shims", True, marks=pytest.mark.slow),
    ],
    indirect=["app"],
)
@pytest.mark.parametrize(("change", "state", "remedy"), CHANGES)
def test_a_change_races_with_a_call_once(change, state, remedy, is_first, app, races):
    jobs = [lambda: change(app), lambda: (app.tokenizer(WORDS), generate(app))]
    unordered(*jobs[:: 1 if is_first else -1])
    if change in MENDED and app.is_shimmed:
        assert races == []
        return
    (race,) = races
    assert state in race["state"] and remedy in race["remedy"]
    assert {place["file"] for access in race["accesses"] for place in access["stack"][:1]} == {__file__}


@pytest.mark.slow
def test_no_change_races_under_the_programs_lock_or_on_its_own_copy(app, races):
    def locked(job):
        with app.lock:
            job(app)

    def on_a_copy():
        mine = SimpleNamespace(model=copy.deepcopy(app.model), tokenizer=copy.deepcopy(app.tokenizer))
        return [(change(mine), generate(mine)) for change, _, _ in CHANGES]

    unordered(on_a_copy, on_a_copy, lambda: generate(app))
    for change, _, _ in CHANGES:
        unordered(lambda: locked(generate), functools.partial(locked, change), lambda: locked(generate))
    assert races == []


def test_calls_and_stores_that_change_nothing_do_not_race(app, races):
    def handle():
        app.model.eval().to("cpu")
        app.tokenizer.padding_side = "left"  # every request's first step
        app.tokenizer.pad_token = "<pad>"
        is_new = not transformers.__version__.startswith("4.")  # 4 swaps each layer's forward to collect its output
        app.tokenizer.decode(generate(app, do_sample=True, output_hidden_states=is_new)[0][:1])
        return app.model(**app.tokenizer(WORDS, return_tensors="pt", return_token_type_ids=False))

    unordered(handle, handle, handle)
    assert races == []


def test_filling_in_what_is_missing_and_saving_do_not_race(app, races, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_DEFAULT", "")
    del os.environ["MY_DEFAULT"]

    def handle():
        os.environ.setdefault("MY_DEFAULT", "1")
        if app.model.generation_config.min_new_tokens is None:
            app.model.generation_config.min_new_tokens = 1
        return generate(app), os.environ["MY_DEFAULT"]

    unordered(handle, lambda: app.model.save_pretrained(tmp_path), handle)
    assert races == []


def test_what_a_call_does_not_read_does_not_race_with_it(app, races):
    def handle(side):
        with app.lock:
            app.model.requests_served = getattr(app.model, "requests_served", 0) + 1
            app.model.generation_config.max_new_tokens = len(side)
            app.tokenizer.padding_side = side
            app.tokenizer(WORDS)
        app.model(IDS).logits.mul_(2)[0] += 1
        return app.tokenizer.decode([5])

    unordered(lambda: handle("left"), lambda: handle("right"))
    assert races == []


def test_a_model_that_the_first_request_loads_is_set_up(app, races, tmp_path):
    app.model.save_pretrained(tmp_path)

    @functools.cache
    def load():
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
        model.generation_config.pad_token_id = 1
        return SimpleNamespace(model=model.double())

    unordered(lambda: generate(load()), lambda: generate(load()))
    assert races == []
    unordered(lambda: generate(load()), lambda: set_length(load()))
    assert len(races) == 1


def test_requests_that_each_make_a_setting_race_only_on_stock(app, races):
    def request(number):
        app.model.generation_config.min_length = number
        app.tokenizer.padding_side = ["left", "right"][number]
        transformers.set_seed(number)
        torch.set_default_dtype([torch.float64, torch.float32][number])
        return app.tokenizer(WORDS), generate(app, do_sample=True), random.random(), numpy.random.rand()

    unordered(lambda: request(0), lambda: request(1))
    assert {race["kind"] for race in races} == (set() if app.is_shimmed else {"attribute", "seed", "setting"})


def test_what_is_set_inside_isolated_races_with_nobody(shims, races):
    app = SimpleNamespace(model=tiny_llama(), tokenizer=word_tokenizer())
    request = ftsafe.isolated(0)(lambda: (set_length(app), set_side(app), in_double()))
    unordered(request, lambda: (app.tokenizer(WORDS), generate(app, do_sample=True), random.random()))
    assert races == []


def test_ftsafes_remedies_clear_the_race(app, races):
    replicas, tokenizers = ftsafe.per_thread(app.model), ftsafe.per_thread(app.tokenizer)

    def own(length):
        replicas.get().generation_config.max_new_tokens = length
        tokenizers.get().padding_side = "left" if length % 2 else "right"
        with ftsafe.rng(0), ftsafe.default_dtype(torch.float64):
            torch.manual_seed(length), random.seed(length), numpy.random.seed(length)
            return replicas.get().generate(IDS, do_sample=True), random.random(), numpy.random.rand()

    def swap():
        with ftsafe.exclusive(app.model):
            copy_data(app)

    unordered(lambda: own(1), lambda: (torch.rand(1), random.random(), app.model(IDS)), swap, lambda: own(2))
    assert races == []


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.calls, self.table, self.lock = 1, 0, None, threading.Lock()

    def forward(self, x, is_careful=True):
        if self.table is None:
            self.table = torch.ones(1)
        with self.lock if is_careful else threading.Lock():
            self.calls += 1
            return x * self.scale

    def rescale(self, scale):
        with self.lock:
            self.scale = scale


def test_a_module_of_the_users_may_lock_inside_its_call(races):
    layer, x = Scaled(), torch.ones(1)
    unordered(lambda: layer(x), lambda: layer.rescale(2), lambda: layer(x))
    assert races == []
    unordered(lambda: layer(x, False), lambda: layer(x, False))
    (race,) = races
    assert race["state"] == "Scaled.calls" and "import ftsafe.auto" in race["remedy"]


def test_what_a_library_stores_in_a_call_races_without_the_shims_only(races):
    model, tokenizer = rope_llama("dynamic"), word_tokenizer()
    jobs = [lambda: model(token_ids(0, 48)), lambda: model(IDS), lambda: model(token_ids(0, 64))]
    jobs += [lambda: tokenizer(WORDS), lambda: tokenizer(WORDS, truncation=True, max_length=3)]
    with ftsafe.patched():
        unordered(*jobs)
    assert races == []
    unordered(*jobs)
    assert len(races) >= 2 and all("import ftsafe.auto" in race["remedy"] for race in races)


@pytest.mark.slow
def test_a_pipeline_and_its_scheduler(races):
    pytest.importorskip("diffusers")
    from ftsafe.stress.models import tiny_unet
    from ftsafe.stress.scenarios._sharing import diffusion_pipeline, draw

    def choose_scheduler():
        pipeline.scheduler = copy.deepcopy(pipeline.scheduler)

    with ftsafe.patched():
        pipeline = diffusion_pipeline(tiny_unet())
        unordered(lambda: draw(pipeline, 1), lambda: draw(pipeline, 2))
        assert races == []
        unordered(lambda: draw(pipeline, 1), lambda: pipeline.scheduler.set_timesteps(5))
        unordered(lambda: draw(pipeline, 1), choose_scheduler)
    assert [race["state"].partition(".")[0] for race in races] == ["DDPMScheduler", "DDPMPipeline"]


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (lambda: torch.manual_seed(1), lambda: torch.randn(1)),
        (lambda: transformers.set_seed(1), lambda: nn.Linear(1, 1)),
        (lambda: torch.manual_seed(1), lambda: nn.Dropout()(torch.ones(1))),
        (lambda: random.seed(1), lambda: random.choice("ab")),
        (lambda: numpy.random.seed(1), lambda: numpy.random.rand()),
    ],
)
def test_seeding_races_with_a_draw_and_draws_do_not_race(seed, draw, races):
    def with_their_own():
        torch.randn(1, generator=torch.Generator().manual_seed(1))
        random.Random(1).random(), numpy.random.default_rng(1).random(), numpy.random.RandomState(1).rand()
        torch.nn.functional.dropout(torch.ones(1), training=False)

    unordered(draw, draw)
    unordered(seed, with_their_own)
    assert races == []
    unordered(draw, seed)
    (race,) = races
    assert race["kind"] == "seed" and "ftsafe.isolated(" in race["remedy"]


def test_a_rewind_is_no_race_once_the_shims_keep_it_to_its_request(races):
    def rewind():
        with torch.random.fork_rng(devices=[]):
            torch.rand(1)

    with ftsafe.patched():
        unordered(lambda: torch.rand(1), rewind, lambda: torch.rand(1))
    assert races == []
    unordered(lambda: torch.rand(1), rewind)
    assert len(races) == 1


def in_double():
    torch.set_default_dtype(torch.float64)
    torch.set_default_dtype(torch.float32)


def benchmarked():
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.benchmark = False


def less_precisely():
    torch.set_float32_matmul_precision("medium")
    torch.set_float32_matmul_precision("highest")


def with_another_activation():
    stock, nn.functional.silu = nn.functional.silu, torch.relu
    nn.functional.silu = stock


def with_another_forward():
    stock = nn.Linear.forward
    nn.Linear.forward = lambda self, x: x
    nn.Linear.forward = stock


@pytest.mark.parametrize(
    "swap", [in_double, benchmarked, less_precisely, with_another_activation, with_another_forward]
)
def test_a_process_wide_swap_races_with_a_call(swap, app, races):
    unordered(lambda: torch.set_default_dtype(torch.float32), lambda: torch.set_num_threads(1), lambda: generate(app))
    assert races == []
    unordered(lambda: generate(app), swap)
    assert races and {race["kind"] for race in races} <= {"setting", "global"}


def test_the_environment_races_by_variable_and_no_value_is_told(races, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "old")

    def set_token():
        os.environ["MY_TOKEN"] = "hunter" + "2"

    unordered(lambda: os.getenv("HOME"), lambda: os.environ.update(MY_TOKEN="other"))
    assert races == []
    unordered(lambda: os.getenv("MY_TOKEN"), set_token)
    (race,) = races
    assert race["state"] == "os.environ['MY_TOKEN']" and "hunter2" not in str(race)


def test_emptying_the_environment_races_with_a_reader(races, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "old")
    before = dict(os.environ)
    try:
        unordered(lambda: os.getenv("MY_TOKEN"), lambda: os.environ.clear())
    finally:
        os.environ.update(before)
    assert "os.environ['MY_TOKEN']" in [race["state"] for race in races]


def test_a_librarys_swap_races_with_a_bystander_without_its_shim_only(races):
    from accelerate import init_empty_weights

    def load():
        with init_empty_weights():
            pass

    with ftsafe.patched():
        unordered(load, lambda: nn.Linear(1, 1))
    assert races == []
    unordered(load, lambda: nn.Linear(1, 1))
    (race,) = races
    assert race["state"] == "Module.register_parameter" and "accelerate.empty_weights" in race["remedy"]


def test_watching_keeps_nothing_alive_and_leaves_no_trace_in_an_object(races):
    model = tiny_llama()
    unordered(functools.partial(model.generate, IDS, max_new_tokens=1))
    model.lm_head = nn.Linear(1, 1)
    assert b"ftsafe" not in pickle.dumps((model.lm_head, model.generation_config))
    torch.utils.swap_tensors(model.lm_head.weight, nn.Parameter(torch.ones(1, 1)))  # refuses a weakly held tensor
    gone = [weakref.ref(model), weakref.ref(model.lm_head)]
    del model
    gc.collect()
    assert [reference() for reference in gone] == [None, None]


def test_a_whole_graph_still_compiles(races):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(2, 2)

        def forward(self, x):
            self.last = self.inner(x)
            return self.last.relu_()

    graphs, layer, x = [], Stateful(), torch.ones(2)
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(compiled(x), layer(x)) and torch.equal(compiled(x), layer(x))
    assert len(graphs) == 1 and races == []
