"""Trainers and Accelerators in threads, and the programs that rely on accelerate's state being shared."""

import copy
import gc
import os
import pickle
import random
import threading
import weakref
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from safetensors.torch import load_file
from transformers import LlamaForCausalLM, Trainer, TrainerCallback

import ftsafe
from ftsafe.stress.models import llama_config, token_ids
from ftsafe.stress.scenarios._trainers import ROWS, Regression, arguments, outcome, trainer
from ftsafe.stress.trial import identical
from support import LIMIT, elsewhere, spawn

pytestmark = [pytest.mark.every_stack, pytest.mark.filterwarnings("error::ftsafe.FtsafeWarning"), pytest.mark.slow]
SHIMS = ["accelerate", "transformers.trainer", "transformers.training_arguments"]
TEXTS = [{"input_ids": token_ids(seed)[0], "labels": token_ids(seed)[0]} for seed in range(10)]
RUNS = [
    {"seed": 1, "gradient_accumulation_steps": 1},
    {"seed": 2, "gradient_accumulation_steps": 2, "bf16": True},
    {"seed": 3, "gradient_accumulation_steps": 3, "gradient_checkpointing": True},
]


def forget_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    with mock.patch.dict(os.environ):
        forget_state()
        yield
        forget_state()


@pytest.fixture(params=["stock", "ftsafe"])
def either(request):
    with ftsafe.patched(only=SHIMS) if request.param == "ftsafe" else nullcontext():
        yield


def noisy_batch(rows):
    ids = torch.stack([row["input_ids"] for row in rows])
    ids[:, random.randrange(8)] = np.random.randint(1, 100)
    return {"input_ids": ids, "labels": ids}


def fine_tune(folder, options, each_step=lambda: None, resume=None):
    """Return the weights, the log and all that the last checkpoint holds."""

    class Meeting(TrainerCallback):
        def on_step_begin(self, *_, **__):
            each_step()

    schedule = {"eval_strategy": "steps", "save_strategy": "steps", "logging_strategy": "steps", "max_steps": 4}
    args = arguments(folder, **schedule, eval_steps=2, save_steps=2, logging_steps=1, **options)
    model = LlamaForCausalLM(llama_config(num_hidden_layers=1, attention_dropout=0.3))
    run = Trainer(model, args, noisy_batch, TEXTS, TEXTS[:3], callbacks=[Meeting()])
    run.train(resume)
    last = folder / "checkpoint-4"
    saved = {
        name: torch.load(last / name, weights_only=False) for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth")
    }
    saved["rng_state.pth"]["numpy"] = pickle.dumps(saved["rng_state.pth"]["numpy"])
    return {
        "weights": model.state_dict(),
        "log": [(entry.get("loss"), entry.get("eval_loss")) for entry in run.state.log_history],
        "predictions": torch.tensor(run.predict(TEXTS[:2]).predictions),
        "saved weights": load_file(last / "model.safetensors"),
        **saved,
    }


def on_stock(folder, options, **more):
    forget_state()
    torch.manual_seed(options["seed"])
    return fine_tune(folder, options, **more)


def in_scopes(folder, options, **more):
    with ftsafe.accelerator_scope(), ftsafe.rng(options["seed"]):
        return fine_tune(folder, options, **more)


def differences(got, want):
    return [name for name in want if not identical(got[name], want[name])]


def test_scoped_runs_equal_stock_runs_bit_for_bit_also_when_resumed(tmp_path):
    for resumes in (False, True):
        places = [str(tmp_path / f"False{n}" / "checkpoint-2") if resumes else None for n in range(len(RUNS))]
        alone = [on_stock(tmp_path / f"{resumes}{n}", run, resume=places[n]) for n, run in enumerate(RUNS)]
        forget_state()
        in_step = threading.Barrier(len(RUNS), timeout=LIMIT * 2)
        with ftsafe.patched():
            together = [
                spawn(in_scopes, tmp_path / f"thread{resumes}{n}", run, each_step=in_step.wait, resume=places[n])
                for n, run in enumerate(RUNS)
            ]
            wait(together, return_when=FIRST_EXCEPTION)
            in_step.abort()  # if one has failed, its error is the one to see
            together = [run for run in together if not isinstance(run.exception(), threading.BrokenBarrierError)]
            assert [differences(run.result(), want) for run, want in zip(together, alone, strict=True)] == [[]] * 3


def test_an_optuna_study_with_n_jobs(tmp_path):
    optuna = pytest.importorskip("optuna")
    in_step, found = threading.Barrier(2, timeout=LIMIT * 2), {}

    def objective(trial):
        options = RUNS[trial.number % 2] | {"learning_rate": trial.suggest_float("learning_rate", 0.001, 0.01)}
        found[trial.number] = options, in_scopes(tmp_path / str(trial.number), options, each_step=in_step.wait)
        return found[trial.number][1]["log"][-2][1]

    with ftsafe.patched():
        optuna.create_study().optimize(objective, n_trials=4, n_jobs=2)
    assert [differences(got, on_stock(tmp_path / "alone", options)) for options, got in found.values()] == [[]] * 4


def test_a_trainers_own_search_runs_one_trial_at_a_time(shims, tmp_path):
    optuna = pytest.importorskip("optuna")

    def search(n_jobs):
        run = Trainer(None, arguments(tmp_path), None, ROWS, ROWS, model_init=lambda: Regression())
        best = run.hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.3)},
            n_trials=3,
            backend="optuna",
            sampler=optuna.samplers.RandomSampler(0),
            n_jobs=n_jobs,
        )
        return best.objective, best.hyperparameters

    with pytest.warns(ftsafe.FtsafeWarning, match="one at a time"):
        found = search(3)
    assert found == search(1)


def test_with_the_one_line_alone_trainers_in_lockstep_keep_their_settings(shims, tmp_path):
    runs = [{"gradient_accumulation_steps": steps} for steps in (1, 2, 4)]
    alone = [outcome(trainer(arguments(tmp_path, **run))) for run in runs]
    meet = threading.Barrier(len(runs), timeout=LIMIT).wait

    def together(run):
        args = arguments(tmp_path, **run)
        meet()
        return outcome(trainer(args, on_init_end=meet, on_step_begin=meet, on_pre_optimizer_step=meet))

    with ThreadPoolExecutor(len(runs)) as pool:
        assert list(pool.map(together, runs * 2)) == alone * 2


def test_trainers_built_in_a_loop_and_run_on_a_pool(shims, tmp_path):
    runs = [{"gradient_accumulation_steps": 2, "bf16": False}, {"bf16": True}]
    alone = [outcome(trainer(arguments(tmp_path, **run))) for run in runs]
    forget_state()
    meet = threading.Barrier(len(runs), timeout=LIMIT).wait
    built = [trainer(arguments(tmp_path, **run), on_pre_optimizer_step=meet) for run in runs]
    arguments(tmp_path)
    with ThreadPoolExecutor(len(runs)) as pool:
        assert list(pool.map(outcome, built)) == alone


def test_a_plain_accelerator_loop_outlives_another_threads_arguments(shims, tmp_path):
    def train(meanwhile):
        forget_state()
        accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), Regression()
        meanwhile()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        prepared = accelerator.prepare(model, optimizer, schedule, torch.utils.data.DataLoader(ROWS[:2]))
        model, optimizer, schedule, batches = prepared
        for batch in batches:
            meanwhile()
            with accelerator.accumulate(model), accelerator.autocast():
                accelerator.backward(accelerator.gather(loss := model(**batch)["loss"]).sum() * loss)
                optimizer.step()
                schedule.step()
        accelerator.save_state(tmp_path / "state")
        meanwhile()
        accelerator.load_state(tmp_path / "state")
        return model.weight.tolist(), accelerator.mixed_precision

    assert train(lambda: elsewhere(arguments, tmp_path)) == train(lambda: None)


def test_so_does_one_that_was_prepared_by_the_thread_that_makes_them(shims, tmp_path):
    def train(meanwhile):
        forget_state()
        accelerator, model = Accelerator(cpu=True), Regression()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        model, optimizer, schedule = accelerator.prepare(
            model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)
        )

        def step():
            accelerator.backward(model(**ROWS[0])["loss"].to(accelerator.device))
            optimizer.step()
            schedule.step()

        for _ in range(2):
            meanwhile()
            elsewhere(step)
        return model.weight.tolist()

    assert train(lambda: arguments(tmp_path)) == train(lambda: None)


@pytest.mark.parametrize("scope", [nullcontext, ftsafe.accelerator_scope])
def test_a_step_that_uses_the_accelerator_compiles_as_it_does_on_stock(scope):
    def autocast(accelerator, x):
        with accelerator.autocast():
            return x @ x

    def gather(accelerator, x):
        return accelerator.gather(x) + PartialState().num_processes

    def missing(accelerator, x):
        return x + (getattr(accelerator.state, "fsdp_plugin", None) is None)

    def compiled(step):
        torch.compiler.reset()
        with suppress(torch._dynamo.exc.Unsupported):  # older releases cannot trace these at all
            accelerator = Accelerator(cpu=True, mixed_precision="bf16")
            return torch.compile(step, backend="eager", fullgraph=True)(accelerator, torch.eye(2))

    stock = {step: result for step in (autocast, gather, missing) if (result := compiled(step)) is not None}
    forget_state()
    with ftsafe.patched(only=SHIMS), scope():
        assert stock and identical({step: compiled(step) for step in stock}, stock)


def test_one_thread_still_resets_and_shares_the_state(either, tmp_path):
    first = Accelerator(cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.raises(AttributeError, match="_reset_state"):
        _ = first.device
    with pytest.raises(ValueError, match="properly initialize"):
        AcceleratorState()
    forget_state()
    second = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=3)
    assert (first.mixed_precision, first.gradient_accumulation_steps) == ("bf16", 3)
    assert vars(first.state) is vars(second.state) is vars(AcceleratorState)["_shared_state"]


def test_other_threads_still_share_it_and_see_a_reset(either):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    assert elsewhere(lambda: Accelerator().mixed_precision) == "bf16"
    elsewhere(lambda: setattr(PartialState(), "debug", True))
    assert PartialState().debug and accelerator.mixed_precision == "bf16"
    elsewhere(forget_state)
    assert AcceleratorState._shared_state == PartialState._shared_state == GradientState._shared_state == {}
    assert Accelerator(cpu=True, mixed_precision="no").mixed_precision == "no"
    elsewhere(Accelerator)
    forget_state()
    with pytest.raises(ValueError, match="properly initialize"):
        AcceleratorState()


def test_a_reset_by_assignment_still_works(either):
    elsewhere(Accelerator, cpu=True)
    forget_state()
    Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._shared_state, PartialState._shared_state = {}, {}
    assert elsewhere(Accelerator, cpu=True, mixed_precision="no").mixed_precision == "no"
    with ftsafe.accelerator_scope():
        assert Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"
    assert AcceleratorState().mixed_precision == "no"


def test_a_trainer_may_run_another_in_a_callback_or_move_between_threads(either, tmp_path):
    alone, inner = outcome(trainer(arguments(tmp_path))), []

    def nested():
        inner.append(outcome(trainer(arguments(tmp_path))))

    assert outcome(trainer(arguments(tmp_path), on_step_end=nested)) == alone
    assert outcome(trainer(arguments(tmp_path), on_step_end=lambda: elsewhere(nested))) == alone
    assert inner == [alone] * 6
    assert elsewhere(outcome, trainer(arguments(tmp_path))) == alone
    assert outcome(elsewhere(trainer, arguments(tmp_path))) == alone
    assert outcome(trainer(pickle.loads(pickle.dumps(elsewhere(arguments, tmp_path))))) == alone
    assert outcome(trainer(copy.deepcopy(arguments(tmp_path)))) == alone


def test_a_callback_sees_its_trainers_state_by_class(either, tmp_path):
    seen = []
    run = trainer(
        arguments(tmp_path, gradient_accumulation_steps=2, max_steps=1),
        on_substep_end=lambda: seen.append((GradientState().sync_gradients, elsewhere(GradientState).sync_gradients)),
    )
    elsewhere(run.train)
    assert seen == [(False, False)]


def test_a_subclass_with_a_mixin_and_a_trainer_that_is_dropped(either, tmp_path):
    class Predicting:
        def predict(self, rows):
            return len(rows)

    class Mine(Predicting, Trainer):
        def train(self, *, offset):
            return super().train().global_step + offset

    run = trainer(arguments(tmp_path), Mine)
    assert (run.train(offset=1), run.predict(ROWS), Predicting().predict(ROWS)) == (4, 8, 8)
    assert not hasattr(Predicting.predict, "__wrapped__")
    model = weakref.ref(run.model)
    del run
    gc.collect()
    assert model() is None
