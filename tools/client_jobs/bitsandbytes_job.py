"""Generation from a model that was loaded in 8 bits."""

import torch
from tiny import saved_llama
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

REQUESTS = 16


def set_up():
    options = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    model, prompts = (
        AutoModelForCausalLM.from_pretrained(saved_llama(), **options),
        torch.randint(3, 9, (REQUESTS, 1, 6)),
    )

    def work(number):
        return model.generate(
            prompts[number], max_new_tokens=4, output_logits=True, return_dict_in_generate=True
        ).logits

    work.model = model
    return work
