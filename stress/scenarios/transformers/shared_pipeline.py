"""A pipeline whose steps pass values through `self` answers one request with another's."""

from typing import Any

from transformers import Pipeline

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_llama
from ftsafe.stress.scenarios._sharing import interrupted, word_tokenizer


class Echo(Pipeline):
    def _sanitize_parameters(self) -> tuple[dict[str, Any], ...]:
        return {}, {}, {}

    def preprocess(self, text: str) -> Any:
        self.text = text
        return self.tokenizer(text, return_tensors="pt")["input_ids"]

    def _forward(self, ids: Any) -> Any:
        return self.model(ids)

    def postprocess(self, outputs: Any) -> str:
        return self.text


def scenario(trial: Trial) -> None:
    pipeline = Echo(tiny_llama(), word_tokenizer(), device="cpu")

    def ask(text: str) -> None:
        trial.expect(pipeline(text) == text, "a request got another's answer")

    with interrupted(trial, pipeline.model.lm_head, lambda: ask("lazy dog")):
        ask("quick fox")
