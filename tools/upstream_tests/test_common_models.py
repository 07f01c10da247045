"""transformers' tests for every model, on three small ones. Its distribution has the tests, but no model's driver."""

import sys
import types
import unittest

import torch
import transformers

# The distribution leaves these two mixins out too.
for module, mixin in [
    ("exporters.test_export", "ExportTesterMixin"),
    ("generation.test_utils", "GenerationTesterMixin"),
]:
    sys.modules[f"tests.{module}"] = types.SimpleNamespace(**{mixin: type(mixin, (), {})})

from tests import test_modeling_common as common  # noqa: E402


class Inputs:
    batch_size, seq_length, vocab_size, is_training = 3, 7, 99, True
    hidden_size, num_hidden_layers, num_attention_heads = 32, 2, 2

    def __init__(self, config_class, **options):
        self.config_class, self.options = config_class, options

    def get_config(self):
        sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        return self.config_class(**{name: getattr(self, name) for name in sizes}, **tokens, **self.options)

    def prepare_config_and_inputs_for_common(self):
        ids = torch.randint(3, self.vocab_size, (self.batch_size, self.seq_length))
        return self.get_config(), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class LlamaTest(common.ModelTesterMixin, unittest.TestCase):
    all_model_classes = (transformers.LlamaModel, transformers.LlamaForCausalLM)
    model_tester = Inputs(transformers.LlamaConfig, intermediate_size=32)


class BertTest(common.ModelTesterMixin, unittest.TestCase):
    all_model_classes = (transformers.BertForMaskedLM, transformers.BertForSequenceClassification)
    model_tester = Inputs(transformers.BertConfig, intermediate_size=32)


class GPT2Test(common.ModelTesterMixin, unittest.TestCase):
    all_model_classes = (transformers.GPT2LMHeadModel,)
    model_tester = Inputs(transformers.GPT2Config)
