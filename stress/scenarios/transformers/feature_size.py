"""A call of a Dia or SpeechT5 feature extractor changes its feature_size under another thread's call."""

from collections.abc import Callable

import numpy
from transformers import DiaFeatureExtractor, SpeechT5FeatureExtractor

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    wave = numpy.sin(numpy.arange(1024, dtype=numpy.float32))
    options = {"sampling_rate": 16000, "return_tensors": "np", "padding": True}
    dia, speech = DiaFeatureExtractor(feature_size=2, hop_length=8), SpeechT5FeatureExtractor(num_mel_bins=4)

    def as_when_alone(call: Callable[[], dict[str, numpy.ndarray]]) -> Callable[[], None]:
        alone = call()["input_values"].tolist()
        return lambda: trial.expect(call()["input_values"].tolist() == alone, "a call got other features")

    stereo = as_when_alone(lambda: dia([wave[:64].reshape(2, 32)], **options))
    trial.explore(stereo, stereo, schedules=15)

    targets = as_when_alone(lambda: speech(audio_target=wave, **options))
    inputs = as_when_alone(lambda: speech(audio=[wave[:8], wave[:4]], **options))
    trial.explore(targets, inputs, schedules=15)
