"""zero3_init_context_manager takes the DeepSpeed config from every thread for a moment. A stand-in plays the config."""

from functools import partial
from typing import Any

from accelerate.utils import DeepSpeedPlugin
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from transformers import integrations
from transformers.integrations import deepspeed

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    is_switching = False

    def load() -> None:
        trial.expect(deepspeed.is_deepspeed_zero3_enabled(), "a bystander's load would have gone without ZeRO-3")

    def make_config(settings: Any) -> Any:
        if is_switching:
            trial.interject(load).join()
        deepspeed.set_hf_deepspeed_config(config := HfDeepSpeedConfig(settings))
        return config

    def expect_the_plugins_config() -> None:
        trial.expect(deepspeed.deepspeed_config() is plugin.dschf.config, "transformers lacks the plugin's config")

    integrations.HfDeepSpeedConfig = make_config
    plugin = DeepSpeedPlugin(zero_stage=3, zero3_init_flag=True)
    plugin.set_deepspeed_weakref()
    off, is_switching = partial(plugin.zero3_init_context_manager, enable=False), True
    with off():
        expect_the_plugins_config()
    expect_the_plugins_config()

    is_switching = False
    trial.crossed(off, off, second_view=lambda: trial.expect(not plugin.zero3_init_flag, "a block lost its switch"))
    trial.expect(plugin.zero3_init_flag, "overlapping blocks left the switch off")
