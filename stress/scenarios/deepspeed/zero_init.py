"""zero.Init casts other threads' tensors and partitions their modules. A stand-in plays DeepSpeed."""

import shutil
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    (package := trial.folder / "deepspeed" / "runtime" / "zero").mkdir(parents=True)
    (trial.folder / "deepspeed" / "__init__.py").touch()
    shutil.copy(Path(__file__).with_name("_stand_in.py"), package / "partition_parameters.py")
    sys.path.insert(0, str(trial.folder))
    init = import_module("deepspeed.runtime.zero.partition_parameters").InsertPostInitMethodToModuleSubClasses

    def expect(dtype: object, size: int, fault: str) -> None:
        trial.expect((torch.ones(1).dtype, torch.nn.Linear(2, 2).weight.numel()) == (dtype, size), fault)

    def owner(dtype: object) -> None:
        expect(dtype, 0, "a block did not get its own dtype and partitions")

    half, brain = partial(init, torch.float16), partial(init, torch.bfloat16)
    with trial.beside(half, partial(owner, torch.float16)):
        expect(torch.float32, 4, "a bystander was cast and partitioned")
    with half():
        with half():
            owner(torch.float16)
        owner(torch.float16)
    trial.crossed(half, brain, partial(owner, torch.float16), partial(owner, torch.bfloat16))
    expect(torch.float32, 4, "a block was left on")
