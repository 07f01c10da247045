"""examples/serve.py under uvicorn, over a local socket."""

import re
import runpy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.request import urlopen

import pytest

from ftsafe.stress.models import tiny_llama
from support import CHECKOUT

clients = SimpleNamespace(**runpy.run_path(CHECKOUT / "tools" / "service_clients.py"))
CLIENTS = 32


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    tiny_llama(num_hidden_layers=1).save_pretrained(folder / "small")
    with clients.serving(folder, f"--weights=small={folder / 'small'}", f"--weights=empty={folder}") as running:
        yield running


def test_every_answer_is_that_of_a_serial_run(service):
    alone = service.serial_run()
    # Otherwise a wrong version, adapter or seed would go unnoticed.
    texts = [
        str([line.get("text") or line.get("texts") for line in answer])
        for (path, _), by_version in zip(clients.REQUESTS, alone, strict=True)
        for answer in by_version.values()
        if path != "/embed"
    ]
    assert len(set(texts)) == len(texts)

    everyone = [clients.Client(number, service, alone) for number in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda client: [client.step() for _ in range(6)], everyone))
    done = sum((client.done for client in everyone), Counter())
    assert set(done) == {"/generate", "/samples", "/stream", "/embed", "/swap", "hang-up"}
    assert [answer for client in everyone for answer in client.wrong] == []
    assert service.serial_run() == alone
    assert service.complaints() == ""


def test_the_metrics_count_a_swap(service):
    def entries():
        with urlopen(f"http://127.0.0.1:{service.port}/metrics", timeout=clients.LIMIT) as response:
            return float(
                re.search(r'^ftsafe_lock_entries_total{lock="the model"} (.+)', response.read().decode(), re.M)[1]
            )

    service.ask("/generate", {"text": "w1"})
    before = entries()
    service.ask("/swap", {"version": "v1"})
    assert entries() > before


def test_each_adapter_changes_the_answer_and_a_stream_adds_up_to_it(service):
    question, texts = {"text": "w3 w4", "seed": 5, "max_new_tokens": 12}, set()
    for adapter in (None, *clients.ADAPTERS):
        [whole] = service.ask("/generate", question | {"adapter": adapter})
        *pieces, last = service.ask("/stream", question | {"adapter": adapter})
        assert len(pieces) > 1
        assert {"text": "".join(piece["text"] for piece in pieces), **last} == whole
        texts.add(whole["text"])
    assert len(texts) == 3


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/generate", {"text": "w1", "adapter": "other"}, 404, "no adapter 'other'"),
        ("/stream", {"text": ""}, 422, "empty"),
        ("/samples", {"text": "w1", "max_new_tokens": 500}, 422, "room for 0"),
        ("/embed", {"text": "w1 " * 200, "max_length": 200}, 422, "room for 128"),
        ("/generate", {"text": "w1", "seed": -1}, 422, "seed"),
        ("/swap", {"version": "other"}, 404, "no version 'other'"),
        ("/swap", {"version": "small"}, 409, "another architecture"),
        ("/swap", {"version": "empty"}, 409, "cannot be loaded"),
    ],
)
def test_a_bad_request_is_told_why_and_changes_nothing(service, path, body, status, cause):
    before = service.ask("/generate", {"text": "w1"})
    found, [answer] = service.post(path, body)
    assert found == status
    assert cause in str(answer["detail"])
    assert service.ask("/generate", {"text": "w1"}) == before
