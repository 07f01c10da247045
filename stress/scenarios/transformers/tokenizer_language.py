"""Whisper's tokenizer stores a call's language and task and reads them back, so a call gets another's prompt ids."""

from threading import Thread
from typing import Any

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._languages import whisper_tokenizer

SHIMS = ["transformers.shared_tokenizer"]
FIRST, SECOND = {"language": "french", "task": "transcribe"}, {"language": "german", "task": "translate"}


def scenario(trial: Trial) -> None:
    tokenizer = whisper_tokenizer(trial.folder)
    alone = [tokenizer.get_decoder_prompt_ids(**options) for options in (FIRST, SECOND)]
    set_prefix_tokens, others = tokenizer.set_prefix_tokens, list[Thread]()

    def second() -> None:
        trial.expect_equal(tokenizer.get_decoder_prompt_ids(**SECOND), alone[1], "another call's language")

    def let_another_in(**options: Any) -> None:
        set_prefix_tokens(**options)
        if options["language"] == FIRST["language"]:
            others.append(trial.interject(second))

    tokenizer.set_prefix_tokens = let_another_in
    trial.expect_equal(tokenizer.get_decoder_prompt_ids(**FIRST), alone[0], "another call's language")
    others.pop().join()
