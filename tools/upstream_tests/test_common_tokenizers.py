"""transformers' tests for every tokenizer, on three fast ones from the hub and a Python one."""

import tempfile
import unittest
from pathlib import Path

import transformers

from tests import test_tokenization_common as common

# The distribution leaves out the text that the tests encode.
FOLDER = Path(tempfile.mkdtemp(dir="."), "fixtures").absolute()
FOLDER.mkdir()
(FOLDER / "sample_text.txt").write_text(
    "Two threads share a tokenizer.\nZwei Fäden, 两个线程, 42 tokens!\n" * 9, "utf-8"
)
common.get_tests_dir = lambda: str(FOLDER.parent)


class BertTest(common.TokenizerTesterMixin, unittest.TestCase):
    tokenizer_class, from_pretrained_id = transformers.BertTokenizer, "google-bert/bert-base-uncased"


class GPT2Test(common.TokenizerTesterMixin, unittest.TestCase):
    tokenizer_class, from_pretrained_id = transformers.GPT2Tokenizer, "openai-community/gpt2"


class T5Test(common.TokenizerTesterMixin, unittest.TestCase):
    tokenizer_class, from_pretrained_id = transformers.T5Tokenizer, "google-t5/t5-small"


class ByT5Test(common.TokenizerTesterMixin, unittest.TestCase):
    tokenizer_class = transformers.ByT5Tokenizer

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.tokenizer_class().save_pretrained(cls.tmpdirname)
