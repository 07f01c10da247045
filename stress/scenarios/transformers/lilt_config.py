"""LiLT layers built at once from one config get the wrong sizes."""

from transformers import LiltConfig
from transformers.models.lilt.modeling_lilt import LiltLayer

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    def new_config() -> LiltConfig:
        return LiltConfig(hidden_size=32, intermediate_size=32, num_attention_heads=2, channel_shrink_ratio=2)

    def shapes(config: LiltConfig) -> object:
        return [weight.shape for weight in LiltLayer(config).parameters()]

    alone = shapes(new_config())

    def build(config: LiltConfig) -> None:
        trial.expect(shapes(config) == alone, "a layer got other sizes than it does alone")

    trial.explore(build, build, setup=new_config, check=lambda config: config.hidden_size == 32, schedules=8)
