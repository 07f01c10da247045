"""Two threads that render one chat template corrupt each other's assistant masks, each with its own tokenizer."""

import threading
from typing import Any

from transformers.utils import chat_template_utils

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._sharing import WORDS, word_tokenizer

TEMPLATE = (
    "{% for message in messages %}{{ pause() }}"
    "{% if message.role == 'user' %}{{ message.content }} "
    "{% else %}{% generation %}{{ message.content }} {% endgeneration %}{% endif %}"
    "{% endfor %}"
)
CHAT = [{"role": role, "content": WORDS} for role in ("user", "assistant") * 2]


def scenario(trial: Trial) -> None:
    if hasattr(chat_template_utils, "ContextVar"):
        trial.skip("this version tracks the assistant's text per thread")
    others: list[threading.Thread] = []

    def mask(pause: Any = str) -> Any:
        options = {"return_dict": True, "return_assistant_tokens_mask": True, "pause": pause}
        return word_tokenizer().apply_chat_template(CHAT, chat_template=TEMPLATE, **options)["assistant_masks"]

    def let_another_render() -> str:
        others.append(trial.interject(lambda: trial.expect(mask() == alone, "the second mask is wrong")))
        return ""

    alone = mask()
    trial.expect(mask(let_another_render) == alone, "the first mask is wrong")
    for other in others:
        other.join()
