"""One thread's allow_all_kernels=True makes other threads trust any kernel repository."""

from typing import Any
from unittest import mock

from transformers import PreTrainedModel
from transformers.integrations import hub_kernels

from ftsafe.stress import Trial
from ftsafe.stress.models import unseeded_llama
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    if not hasattr(hub_kernels, "allow_all_hub_kernels"):
        trial.skip("this version has no kernel-trust flag")

    def note_trust(model: Any, *args: Any, allow_all_kernels: bool = False, **kwargs: Any) -> str:
        model.trusts_kernels = allow_all_kernels
        return "eager"

    with mock.patch.object(PreTrainedModel, "_check_and_adjust_attn_implementation", note_trust):
        check_switch(
            trial, hub_kernels.allow_all_hub_kernels, lambda: unseeded_llama().trusts_kernels, "trust in any kernel"
        )
