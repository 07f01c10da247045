"""`transformers serve` on the loopback address, asked for chat completions of several lengths."""

import atexit
import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import ProxyHandler, Request, build_opener

from tiny import saved_llama, text

REQUESTS = 12


def set_up():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder, address, ask = saved_llama(), f"http://127.0.0.1:{port}", build_opener(ProxyHandler({})).open
    options = folder, "--device", "cpu", "--host", "127.0.0.1", "--port", str(port)
    server = subprocess.Popen([sys.executable, "-m", "transformers.cli.transformers", "serve", *options])
    atexit.register(lambda: (server.terminate(), server.wait()))

    def work(number):
        body = {"model": folder, "messages": [{"role": "user", "content": text(number)}]}
        body = json.dumps(body | {"stream": False, "max_tokens": 4 + number, "temperature": 0}).encode()
        with ask(
            Request(f"{address}/v1/chat/completions", body, {"Content-Type": "application/json"}), timeout=60
        ) as answer:
            return json.load(answer)["choices"][0]["message"]["content"]

    while server.poll() is None:
        with suppress(OSError), ask(f"{address}/health", timeout=5):
            return work
        time.sleep(0.1)
    raise RuntimeError("the server ended before it was ready")
