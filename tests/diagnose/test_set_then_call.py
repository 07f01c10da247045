"""The audit's pattern for applications. A comment marks each line that must be reported; no other may be."""

import json
import textwrap

from ftsafe.cli import main
from ftsafe.diagnose.audit.scan import audit

SERVICE = """
    import asyncio, functools, logging, threading
    import ftsafe, registry
    from transformers import AutoTokenizer, pipeline

    words = AutoTokenizer.from_pretrained("a")
    words.padding_side = "left"
    words("warm")
    local, cache, stats, lock = threading.local(), {}, Stats(), threading.Lock()

    def attribute(text, side):
        words.padding_side = side  # found
        return words(text)

    async def on_the_app(request, length):
        request.app.state.model.generation_config.max_new_tokens = length  # found
        return await asyncio.to_thread(request.app.state.model.generate, request.ids)

    def through_aliases(request, wanted):
        served = app.state.models["large"]
        config = served.config
        config.use_cache = wanted  # found
        if request:
            return served(request)

    def setter(name):
        registry.painter.set_adapters([name])  # found
        return registry.painter("a cat")

    def computed(options):
        for name, value in options.items():
            setattr(model.generation_config, name, value)  # found
        return model.generate()

    @functools.lru_cache
    def get_model():
        model = load()
        model.config.use_cache = True
        model(1)
        return model

    def from_a_cache(name):
        mine = get_model()
        mine.set_adapter(name)  # found
        return mine.generate()

    def encode(text):
        return words(text)

    def through_a_helper(text, side):
        words.padding_side = side  # found
        return encode(text)

    def lock_ends_too_soon(text, side):
        with lock:
            words.padding_side = side  # found
        return words(text)

    def create_app():
        translator = pipeline("translation")
        translator.tokenizer.src_lang = "en"
        translator("warm")

        @app.post("/")
        def route(text, language):
            translator.tokenizer.src_lang = language  # found
            return translator(text)

    class View:
        def post(self, side):
            words.padding_side = side  # found
            return words.encode("a")

    def under_a_lock(text, side):
        with lock:
            words.padding_side = side
            return words(text)

    async def under_exclusive(name):
        async with ftsafe.exclusive(model):
            model.set_adapter(name)
            return await asyncio.to_thread(model.generate)

    def by_hand(text, side):
        lock.acquire()
        try:
            words.padding_side = side
            return words(text)
        finally:
            lock.release()

    def a_replica(name):
        model = replicas.get()
        model.set_adapter(name)
        return model.generate()

    def a_threads_own(text, side):
        local.words.padding_side = side
        return local.words(text)

    def a_copy(length):
        config = copy.deepcopy(model.generation_config)
        config.max_new_tokens = length
        return model.generate(generation_config=config)

    def an_argument(words, side):
        words.padding_side = side
        return words("a")

    def a_block_of_the_library():
        with model.disable_adapter():
            return model.generate()

    def no_model(key):
        stats.count += 1
        cache[key] = stats.report()
        app.state.served += 1
        return cache.get(key), app.state.model.generate(), render(stats)

    def replaces_the_whole():
        app.state.model = load()
        app.state.model("warm")

    def uses_first(text):
        found = words(text)
        words.last = text
        return found

    @app.on_event("startup")
    def begin():
        words.padding_side = "left"
        words("warm")
"""


def test_exactly_the_marked_lines_are_found(tmp_path):
    (tmp_path / "service.py").write_text(source := textwrap.dedent(SERVICE))
    found = [finding.line for finding in audit(str(tmp_path)).findings if finding.kind == "set-then-call"]
    assert found == [number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# found")]


def test_a_finding_gives_the_remedy_and_a_comment_accepts_it(tmp_path, capsys):
    source = "def handle(side):\n    tokenizer.padding_side = side{}\n    return tokenizer('é')\n"
    (file := tmp_path / "service.py").write_text(source.format(""), encoding="utf-8")
    assert main(["audit", str(file), "--check"]) == 1
    assert "2: set-then-call in handle: tokenizer.padding_side\n    pass it as an argument" in capsys.readouterr().out
    file.write_text(source.format("  #FTsafe : Accept (one client)"), encoding="utf-8")
    assert main(["audit", str(file), "--check"]) == 0
    capsys.readouterr()
    main(["audit", str(file), "--json"])
    assert [finding["reason"] for finding in json.loads(capsys.readouterr().out)["findings"]] == [
        "accepted by a comment"
    ]
