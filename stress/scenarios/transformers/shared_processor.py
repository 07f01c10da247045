"""A processor whose steps pass values through `self`, as VibeVoice's do, answers with another call's."""

from threading import Thread

from transformers import ProcessorMixin

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    others: list[Thread] = []

    class Processor(ProcessorMixin):
        def __init__(self) -> None:
            pass

        def measure(self, audio: list[float]) -> None:
            self.audio_tokens = len(audio)

        def __call__(self, audio: list[float]) -> str:
            self.measure(audio)
            if len(audio) == 1:
                others.append(trial.interject(lambda: call(3)))
            return "<audio>" * self.audio_tokens

    processor = Processor()

    def call(length: int) -> None:
        trial.expect_equal(processor([0.0] * length), "<audio>" * length, "another call's number of tokens")

    call(1)
    others.pop().join()
