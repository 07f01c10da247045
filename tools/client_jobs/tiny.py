"""The tiny language model that several jobs use."""

import tempfile

from ftsafe.stress.models import tiny_llama
from ftsafe.stress.scenarios._sharing import WORDS, word_tokenizer


def saved_llama(**overrides):
    """Return a folder with a model and its tokenizer. Jobs run in a temporary folder, so it goes with that."""
    folder, tokenizer = tempfile.mkdtemp(dir="."), word_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    tiny_llama(vocab_size=len(tokenizer), **overrides).save_pretrained(folder)
    return folder


def text(number, length=5):
    words = WORDS.split()
    return " ".join(words[(number + step * (1 + number % 3)) % len(words)] for step in range(length + number % 3))
