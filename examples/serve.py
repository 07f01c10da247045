"""A FastAPI service that shares one language model between requests, each with its own seed and LoRA adapter.

    ftsafe run examples/serve.py --port 8000 [--generator NAME] [--weights v2=FOLDER] [--adapter legal=FOLDER]

Each answer is the one that the request would get alone, from one version of the weights, which the answer names.
/docs lists the endpoints. It needs fastapi, uvicorn, peft and prometheus-client. The models download on first use.

Without --port it checks itself: it serves a mix of requests on many threads at once, from cold, and then the same
requests one at a time. The exit status is 1 if any answer differs. `--stock` shows what happens without ftsafe.
"""

import argparse
import asyncio
import json
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import cache
from http.client import HTTPConnection

import torch
import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.responses import Response, StreamingResponse
from peft import PeftModel
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from pydantic import BaseModel, Field
from transformers import AsyncTextIteratorStreamer, AutoModel, AutoModelForCausalLM, AutoTokenizer

import ftsafe

FIRST_VERSION = "v1"


class Text(BaseModel, extra="forbid"):
    text: str = Field(max_length=100_000)
    max_length: int = Field(128, ge=1, le=100_000, description="Tokens of the text to keep.")


class Question(Text):
    seed: int = Field(0, ge=0, lt=2**64)
    adapter: str | None = None
    max_new_tokens: int = Field(6, ge=1, le=1024)


class Samples(Question):
    count: int = Field(2, ge=1, le=8)


class Swap(BaseModel, extra="forbid"):
    version: str


class Shared:
    """How requests share the model. Every block serves both `with` and `async with`."""

    def __init__(self, model):
        self.model = model
        # The active adapter is a setting of the model. Replicas have their own, and share the weights.
        self.replicas = ftsafe.per_thread(model)

    def for_this_thread(self):
        return self.replicas.get()

    def seeded(self, seed):
        return ftsafe.rng(seed)

    def reading(self):
        return ftsafe.shared(self.model)

    def writing(self):
        return ftsafe.exclusive(self.model)


class Unprotected:
    """The same without ftsafe, which is right for one request at a time."""

    def __init__(self, model):
        self.model = model

    def for_this_thread(self):
        return self.model

    def seeded(self, seed):
        torch.manual_seed(seed)
        return nullcontext()

    def reading(self):
        return nullcontext()

    writing = reading


class Generator:
    """`versions` and `adapters` map names to folders. Clients give names, so they cannot have other files read."""

    def __init__(self, versions, adapters, sharing):
        self.versions, self.adapters, self.version = versions, adapters, FIRST_VERSION
        self.tokenizer = AutoTokenizer.from_pretrained(versions[self.version])
        model = self._load(self.version)
        self.weights = model.state_dict()  # now, because peft renames them
        self.context_length = context_length_of(model)
        for name, folder in adapters.items():
            if isinstance(model, PeftModel):
                model.load_adapter(folder, name)
            else:
                model = PeftModel.from_pretrained(model, folder, name)
        self.sharing = sharing(model.eval())

    def _load(self, version):
        return AutoModelForCausalLM.from_pretrained(self.versions[version], dtype=torch.float32)

    def encode(self, question):
        if question.adapter not in (None, *self.adapters):
            raise HTTPException(404, f"There is no adapter {question.adapter!r}. Choose from {list(self.adapters)}.")
        return encode(self.tokenizer, question, self.context_length - question.max_new_tokens)

    def sample(self, question, inputs, **options):
        model = self.sharing.for_this_thread()
        if question.adapter:
            model.set_adapter(question.adapter)
        with model.disable_adapter() if self.adapters and not question.adapter else nullcontext():
            tokens = model.generate(**inputs, do_sample=True, max_new_tokens=question.max_new_tokens, **options)
        return self.tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    def read(self, version):
        if version not in self.versions:
            raise HTTPException(404, f"There is no version {version!r}. Choose from {list(self.versions)}.")
        try:
            weights = self._load(version).state_dict()
        except (OSError, ValueError) as error:
            raise HTTPException(409, f"Version {version!r} cannot be loaded: {error}") from error
        if shapes_of(weights) != shapes_of(self.weights):
            raise HTTPException(409, f"Version {version!r} has another architecture than the model being served.")
        return weights

    def replace(self, version, weights):
        for name, tensor in weights.items():
            self.weights[name].copy_(tensor)
        self.version = version


class Encoder:
    """A model that nothing changes needs no block at all."""

    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name, dtype=torch.float64)

    @torch.no_grad()
    def embed(self, text):
        inputs = encode(self.tokenizer, text, context_length_of(self.model))
        return self.model(**inputs).last_hidden_state[0].mean(0).tolist()


def encode(tokenizer, text, room):
    options = {"truncation": True, "max_length": text.max_length, "return_token_type_ids": False}
    inputs = tokenizer(text.text, return_tensors="pt", **options)
    if not (length := inputs.input_ids.shape[1]):
        raise HTTPException(422, "The text is empty.")
    if length > room:
        raise HTTPException(422, f"The text has {length} tokens, and the model has room for {max(room, 0)}.")
    return inputs


def context_length_of(model):
    return getattr(model.config, "max_position_embeddings", sys.maxsize)


def shapes_of(weights):
    return {name: tensor.shape for name, tensor in weights.items()}


def once(load):
    """Load on first use. Different models load side by side, and beside requests that are being served."""
    lock, cached = threading.Lock(), cache(load)

    def get():
        with lock:
            try:
                return cached()
            except (OSError, ValueError) as error:
                raise HTTPException(503, f"The model cannot be loaded: {error}") from error

    return get


def make_app(versions, adapters, encoder_name, sharing=Shared):
    app = FastAPI(title="ftsafe's example service")
    get_generator = app.state.get_generator = once(lambda: Generator(versions, adapters, sharing))
    get_encoder = once(lambda: Encoder(encoder_name))
    producers = set()  # the event loop holds its tasks weakly
    registry = CollectorRegistry()
    registry.register(ftsafe.PrometheusCollector())

    def prepare(question):
        generator = get_generator()
        return generator, generator.sharing, generator.encode(question)

    @app.post("/embed")
    def embed(text: Text):
        """Return the mean of the text's token vectors."""
        return {"vector": get_encoder().embed(text)}

    @app.post("/generate")
    def generate(question: Question):
        """Sample one answer."""
        generator, model, inputs = prepare(question)
        with model.reading(), model.seeded(question.seed):
            return {"version": generator.version, "text": generator.sample(question, inputs)}

    # The async endpoints use asyncio's workers, not FastAPI's. During a swap those may all be waiting in `reading`
    # above, while the swap waits for a request that needs a worker.
    @app.post("/samples")
    async def samples(question: Samples):
        """Sample several answers from one seed."""
        generator, model, inputs = await asyncio.to_thread(prepare, question)
        async with model.reading(), model.seeded(question.seed):
            texts = [await asyncio.to_thread(generator.sample, question, inputs) for _ in range(question.count)]
            return {"version": generator.version, "texts": texts}

    @app.post("/stream")
    async def stream(question: Question):
        """Send a line of JSON for each piece of text, and then one with the version."""
        generator, model, inputs = await asyncio.to_thread(prepare, question)
        pieces = AsyncTextIteratorStreamer(generator.tokenizer, skip_prompt=True, skip_special_tokens=True)
        hung_up = threading.Event()

        # A task of its own, so that a client that reads slowly does not hold up a swap.
        async def produce():
            options = {"streamer": pieces, "stopping_criteria": [lambda *_, **__: hung_up.is_set()]}
            try:
                async with model.reading(), model.seeded(question.seed):
                    await asyncio.to_thread(generator.sample, question, inputs, **options)
                    return generator.version
            finally:
                pieces.on_finalized_text("", stream_end=True)  # `generate` does not if it fails

        async def lines():
            producers.add(producer := asyncio.create_task(produce()))
            producer.add_done_callback(producers.discard)
            try:
                async for text in pieces:
                    if text:
                        yield json.dumps({"text": text}) + "\n"
                yield json.dumps({"version": await asyncio.shield(producer)}) + "\n"
            finally:
                hung_up.set()

        return StreamingResponse(lines(), media_type="application/x-ndjson")

    @app.post("/swap")
    async def swap(order: Swap):
        """Replace the weights. Requests in flight end on the old ones."""
        generator = await asyncio.to_thread(get_generator)
        weights = await asyncio.to_thread(generator.read, order.version)  # the slow part, while requests go on
        async with generator.sharing.writing():
            await asyncio.to_thread(generator.replace, order.version, weights)
        return {"version": order.version}

    @app.get("/metrics")
    async def metrics():
        """Say what ftsafe has made wait. It needs no worker, so it answers even if they are all stuck."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


def answers(app, requests, threads):
    """Serve on a free local port, and send `requests` from `threads` clients."""

    def post(request):
        path, body = request
        with closing(HTTPConnection(*listener.getsockname())) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode()

    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(threads + 1) as pool:
        pool.submit(server.run, [listener])
        began = time.perf_counter()
        try:
            found = list(pool.map(post, requests))
        finally:
            server.should_exit = True
    print(f"{len(requests)} requests, {threads} at a time: {time.perf_counter() - began:.1f} s, loading included")
    return found


def check(new_app, threads):
    texts = {
        "/generate": "The capital of France is",
        "/samples": "Free-threaded Python lets one process use every core, which means that",
        "/stream": "A short poem about a lighthouse:",
    }
    requests = [
        (path, {"text": text, "max_length": max_length})
        for sampling, text in texts.items()
        for max_length in (4, 8, 24)
        for path in (sampling, "/embed")
    ]
    together, alone = answers(new_app(), requests, threads), answers(new_app(), requests, 1)
    wrong = [(*request, got) for request, got, want in zip(requests, together, alone, strict=True) if got != want]
    failed = [answer for status, answer in alone if status != 200]
    for path, body, got in wrong:
        print(f"differs: {path} {body}: {str(got)[:100]}")
    if failed:
        print(f"{len(failed)} requests failed even one at a time: {failed[0]}")
    print(f"{len(wrong)} of {len(requests)} answers differ from the serial run")
    return 1 if wrong or failed else 0


def named_folder(text):
    name, _, folder = text.partition("=")
    if not name or not folder:
        raise argparse.ArgumentTypeError(f"write NAME=FOLDER, not {text!r}")
    return name, folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    named = {"type": named_folder, "action": "append", "default": [], "metavar": "NAME=FOLDER"}
    parser.add_argument("--generator", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--weights", **named, help=f"another version of the generator, which is {FIRST_VERSION}")
    parser.add_argument("--adapter", **named, help="a LoRA adapter of the generator")
    parser.add_argument("--port", type=int, help="serve on this port of 127.0.0.1; 0 picks a free one")
    parser.add_argument("--threads", type=int, default=6, help="the clients of the check")
    parser.add_argument("--stock", action="store_true", help="run without ftsafe")
    options = parser.parse_args()
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    if not 0 <= (options.port or 0) < 2**16:
        parser.error("--port is a number from 0 to 65535")
    if not options.stock:
        ftsafe.install()  # a real service puts `import ftsafe.auto` first instead
    torch.set_num_threads(1)  # the requests are what runs in parallel

    def new_app():
        versions = {FIRST_VERSION: options.generator, **dict(options.weights)}
        return make_app(versions, dict(options.adapter), options.encoder, Unprotected if options.stock else Shared)

    if options.port is None:
        return check(new_app, options.threads)
    app = new_app()
    try:
        generator = app.state.get_generator()
    except HTTPException as error:
        parser.error(error.detail)
    if not options.stock:
        ftsafe.freeze(generator.sharing.model)  # now, while there is no other thread
    uvicorn.run(app, port=options.port, access_log=False)
    return 0


if __name__ == "__main__":
    sys.exit(main())
