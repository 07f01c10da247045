"""Two calls of one diffusion pipeline step the same scheduler, and the first draws another image."""

from diffusers import DDPMPipeline  # noqa: F401

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_unet
from ftsafe.stress.scenarios._sharing import diffusion_pipeline, draw, interrupted


def scenario(trial: Trial) -> None:
    pipeline = diffusion_pipeline(tiny_unet())
    alone = {steps: draw(pipeline, steps) for steps in (2, 4)}

    def request(steps: int) -> None:
        trial.expect_equal(draw(pipeline, steps), alone[steps], "the image differs from one drawn alone")

    with interrupted(trial, pipeline.unet.conv_in, lambda: request(2), at_call=2):
        trial.attempt(lambda: request(4))
