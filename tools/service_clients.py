"""Start examples/serve.py on tiny models, and check its answers to many clients. For the soak and the tests."""

import itertools
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

from ftsafe.stress.models import VOCABULARY, llama_config

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "serve.py"
VERSIONS, ADAPTERS = ("v1", "v2"), ("legal", "medical")
LIMIT = 120
"""Seconds to wait for the service to start, or to answer."""
REQUESTS = [
    (path, {"text": f"w{seed + 1} w9 w4", "seed": seed, "adapter": adapter, "max_new_tokens": length})
    for seed, ((path, length), adapter, _) in enumerate(
        itertools.product([("/generate", 6), ("/samples", 3), ("/stream", 10)], [None, *ADAPTERS], range(2))
    )
]
REQUESTS += [("/embed", {"text": "w5 w6 w7 w8", "max_length": length}) for length in (2, 4)]


def save_models(folder):
    """Return the service's arguments for them."""
    backend = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    for seed, name in enumerate(VERSIONS + ADAPTERS):
        torch.manual_seed(seed)
        model = LlamaForCausalLM(llama_config())
        if name in ADAPTERS:
            model = get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM"))
        else:
            PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder / name)
        model.save_pretrained(folder / name)
    first, *others = VERSIONS + ADAPTERS
    named = [f"--{'adapter' if name in ADAPTERS else 'weights'}={name}={folder / name}" for name in others]
    return [f"--generator={folder / first}", f"--encoder={folder / first}", *named]


@contextmanager
def serving(folder, *more_arguments):
    log = folder / "service.log"
    command = [sys.executable, EXAMPLE, "--port=0", *save_models(folder), *more_arguments]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + LIMIT
            while not (address := re.search(r"running on http://127\.0\.0\.1:(\d+) ", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The service did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield Service(process.pid, int(address[1]), log)
        finally:
            process.kill()


class Service:
    def __init__(self, pid, port, log):
        self.pid, self.port, self.log = pid, port, log

    def complaints(self):
        """Return the log from its first warning or error on. A stall is a warning."""
        log = re.sub(r".*freeze\(\) did nothing: (the GIL|it has been tested).*", "", self.log.read_text())
        found = re.search(r"^.*(Warning|WARNING|ERROR|Traceback|Exception)(?s:.*)", log, re.MULTILINE)
        return found[0] if found else ""

    def post(self, path, body, lines=None):
        """Return the status and the answer's lines. With `lines`, hang up after that many."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=LIMIT)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                return response.status, [json.loads(line) for line in itertools.islice(response, lines)]

    def ask(self, path, body, lines=None):
        status, answer = self.post(path, body, lines)
        if status != 200:
            raise RuntimeError(f"{path} {body} gave {status}: {answer}")
        return answer

    def serial_run(self):
        """Return each request's answer from each version, asked one at a time."""
        answers = [{} for _ in REQUESTS]
        for version in VERSIONS:
            self.ask("/swap", {"version": version})
            for request, by_version in zip(REQUESTS, answers, strict=True):
                by_version[version] = self.ask(*request)
        return answers


class Client:
    """Client 0 also swaps the weights after each answer, and every third one hangs up on its streams."""

    def __init__(self, number, service, alone):
        self.number, self.service, self.alone = number, service, alone
        self.done, self.wrong, self._random = Counter(), [], random.Random(number)

    def step(self):
        choice = self._random.randrange(len(REQUESTS))
        (path, body), alone = REQUESTS[choice], self.alone[choice]
        lines = self._random.randint(1, 3) if path == "/stream" and self.number % 3 == 1 else None
        answer = self.service.ask(path, body, lines)
        # A whole answer names its version, so it can equal only that version's.
        if answer not in [each[:lines] for each in alone.values()]:
            self.wrong.append(f"{path} {body} gave {answer}, and alone {alone}")
        self.done["hang-up" if lines else path] += 1
        if self.number == 0:
            self.service.ask("/swap", {"version": VERSIONS[self.done["/swap"] % len(VERSIONS)]})
            self.done["/swap"] += 1
