"""A small threaded inference service that loads its models on first use, and checks itself.

    PYTHON_GIL=0 python examples/serve.py

It serves a mix of requests on many threads at once, from cold, and then the same requests one at a time. The exit
status is 1 if any answer differs. `--stock` shows what happens without ftsafe. The models download on first use.
"""

import argparse
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import ftsafe

TEXTS = [
    "The capital of France is",
    "Free-threaded Python lets one process use every core, which means that",
    "A short poem about a lighthouse:",
]


def once(load):
    """Load on first use. Different models load side by side, and beside requests that are being served."""
    lock, cached = threading.Lock(), cache(load)

    def get():
        with lock:
            return cached()

    return get


class Service:
    def __init__(self, generator_name, encoder_name):
        import torch
        from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

        def loader(kind, name, dtype):
            return once(lambda: (AutoTokenizer.from_pretrained(name), kind.from_pretrained(name, dtype=dtype)))

        self.generator = loader(AutoModelForCausalLM, generator_name, torch.float32)
        self.encoder = loader(AutoModel, encoder_name, torch.float64)
        self.no_grad = torch.no_grad

    def generate(self, text, max_length):
        tokenizer, model = self.generator()
        prompt = tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt")
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=6, do_sample=False, pad_token_id=0)[0])

    def embed(self, text, max_length):
        tokenizer, model = self.encoder()
        inputs = tokenizer(text, truncation=True, padding="max_length", max_length=max_length, return_tensors="pt")
        with self.no_grad():
            return model(**inputs).last_hidden_state[0, 0].tolist()


def handler_for(service):
    routes = {"/generate": service.generate, "/embed": service.embed}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, answer = 200, routes[self.path](**request)
            except Exception as error:
                status, answer = 500, f"{type(error).__name__}: {error}"
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    return Handler


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def answers(service, requests, threads):
    """Serve on a free local port, and send `requests` from `threads` clients."""

    def post(request):
        path, body = request
        connection = HTTPConnection(*server.server_address)
        connection.request("POST", path, json.dumps(body))
        with connection.getresponse() as response:
            return response.status, json.load(response)

    with Server(("127.0.0.1", 0), handler_for(service)) as server, ThreadPoolExecutor(threads) as clients:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        began = time.perf_counter()
        try:
            found = list(clients.map(post, requests))
        finally:
            server.shutdown()
    print(f"{len(requests)} requests, {threads} at a time: {time.perf_counter() - began:.1f} s, loading included")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--generator", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--threads", type=int, default=6)
    parser.add_argument("--stock", action="store_true", help="run without ftsafe")
    options = parser.parse_args()
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    if not options.stock:
        ftsafe.install()  # a real service puts `import ftsafe.auto` first instead

    requests = [
        (path, {"text": text, "max_length": max_length})
        for text in TEXTS
        for max_length in (4, 8, 24)
        for path in ("/generate", "/embed")
    ]
    together = answers(Service(options.generator, options.encoder), requests, options.threads)
    alone = answers(Service(options.generator, options.encoder), requests, 1)
    wrong = [(*request, got) for request, got, want in zip(requests, together, alone, strict=True) if got != want]
    failed = [answer for status, answer in alone if status != 200]
    for path, body, got in wrong:
        print(f"differs: {path} {body}: {str(got)[:100]}")
    if failed:
        print(f"{len(failed)} requests failed even one at a time: {failed[0]}")
    print(f"{len(wrong)} of {len(requests)} answers differ from the serial run")
    return 1 if wrong or failed else 0


if __name__ == "__main__":
    sys.exit(main())
