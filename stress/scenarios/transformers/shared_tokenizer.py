"""A shared tokenizer applies another call's truncation, padding or target language, with no error."""

import threading
from typing import Any

from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._sharing import WORDS, word_tokenizer

CALLS: list[dict[str, Any]] = [
    {"text": WORDS},
    {"text": WORDS, "truncation": True, "max_length": 3},
    {"text": WORDS, "padding": "max_length", "max_length": 20},
    {"text_target": WORDS},
]


def scenario(trial: Trial) -> None:
    interruptions: list[int] = []
    others: list[threading.Thread] = []

    class Translating(PreTrainedTokenizerFast):
        """Marks each text with its language, as NLLB's tokenizer does."""

        def _switch_to_input_mode(self) -> None:
            self._tokenizer.post_processor = TemplateProcessing("eng $A", special_tokens=[("eng", 3)])

        def _switch_to_target_mode(self) -> None:
            self._tokenizer.post_processor = TemplateProcessing("fra $A", special_tokens=[("fra", 4)])

        def set_truncation_and_padding(self, *args: Any, **kwargs: Any) -> None:
            super().set_truncation_and_padding(*args, **kwargs)
            if interruptions:
                other = interruptions.pop()
                others.append(trial.interject(lambda: call(other)))

    tokenizer = word_tokenizer(Translating)
    alone = [tokenizer(**options)["input_ids"] for options in CALLS]

    def call(number: int) -> None:
        trial.expect(tokenizer(**CALLS[number])["input_ids"] == alone[number], "a call got another call's options")

    for first in range(len(CALLS)):
        for second in range(len(CALLS)):
            interruptions.append(second)
            call(first)
            others.pop().join()
