"""A quantisation, which GPTQModel spreads over threads of its own. The result is the bytes that it saves."""

import hashlib
import tempfile
from pathlib import Path

from gptqmodel import GPTQModel, QuantizeConfig
from tiny import saved_llama, text

REQUESTS = 1


def set_up():
    source = saved_llama(hidden_size=64, intermediate_size=128)

    def work(number):
        model, folder = (
            GPTQModel.load(source, QuantizeConfig(bits=4, group_size=32, device="cpu")),
            tempfile.mkdtemp(dir="."),
        )
        model.quantize([text(row, 40) for row in range(8)], batch_size=1)
        model.save(folder)
        return [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(Path(folder).glob("*.safetensors"))]

    return work
