"""The flags for a quantized or ZeRO-3 build are on in every thread, and the first block to end clears them."""

from transformers import modeling_utils

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    check_switch(trial, modeling_utils.set_quantized_state, lambda: modeling_utils._is_quantized, "the quantized flag")
    check_switch(trial, modeling_utils.set_zero3_state, lambda: modeling_utils._is_ds_init_called, "the ZeRO-3 flag")
