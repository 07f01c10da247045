"""A language or task for each request, on a shared tokenizer or processor."""

import asyncio
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import transformers

import ftsafe
from ftsafe._sync import waits
from ftsafe.shims.transformers import shared_processor
from ftsafe.stress.scenarios._languages import nllb_tokenizer, whisper_tokenizer
from support import LIMIT, elsewhere, spawn, wait_until

pytestmark = [pytest.mark.every_stack, pytest.mark.filterwarnings("error::ftsafe.FtsafeWarning")]
SHIMS = ["tokenizers", "transformers.shared_tokenizer", "transformers.shared_processor"]
LANGUAGES = ["fra_Latn", "deu_Latn", "spa_Latn", "ita_Latn"]


@pytest.fixture
def protected():
    with ftsafe.patched(only=SHIMS):
        yield


@pytest.fixture(params=["stock", "ftsafe"])
def either(request):
    with ftsafe.patched(only=SHIMS) if request.param == "ftsafe" else nullcontext():
        yield


@pytest.fixture
def nllb(tmp_path):
    return nllb_tokenizer(tmp_path)


def language_of(tokenizer, ids):
    return tokenizer.convert_ids_to_tokens(ids[0])


def test_requests_keep_their_source_and_target_and_run_together(protected, nllb):
    all_set = threading.Barrier(len(LANGUAGES), timeout=LIMIT)

    def encode(source, target):
        nllb.src_lang, nllb.tgt_lang = source, target
        all_set.wait()
        together = nllb(Meeting(["a b"]))
        encoded = nllb("a b", text_target="c")
        assert (nllb.src_lang, nllb.tgt_lang, together.input_ids[0]) == (source, target, encoded.input_ids)
        return language_of(nllb, encoded.input_ids), language_of(nllb, encoded.labels)

    class Meeting(list):
        has_met = False

        def __len__(self):
            if not self.has_met:
                self.has_met = all_set.wait() is not None
            return super().__len__()

    with ThreadPoolExecutor(len(LANGUAGES)) as pool:
        assert list(pool.map(encode, LANGUAGES, LANGUAGES[::-1])) == list(zip(LANGUAGES, LANGUAGES[::-1], strict=True))
    assert language_of(nllb, nllb("a").input_ids) == nllb.src_lang in LANGUAGES


@pytest.mark.parametrize("by_prompt_ids", [False, True])
def test_tasks_keep_whispers_language_for_their_workers(protected, tmp_path, by_prompt_ids):
    tokenizer = whisper_tokenizer(tmp_path)

    async def request(language, both_set):
        (tokenizer.get_decoder_prompt_ids if by_prompt_ids else tokenizer.set_prefix_tokens)(language=language)
        await both_set.wait()
        return (await asyncio.to_thread(tokenizer, "a")).input_ids

    async def main(*languages):
        both_set = asyncio.Barrier(len(languages))
        return await asyncio.gather(*(request(language, both_set) for language in languages))

    alone = [*asyncio.run(main("french")), *asyncio.run(main("german"))]
    assert asyncio.run(main("french", "german")) == alone and alone[0] != alone[1]


def test_a_method_that_sets_a_language_and_uses_it_is_one_call(protected, nllb):
    others = []

    class Translating(type(nllb)):
        def encode_as(self, language, meanwhile=None):
            self.src_lang = language
            if meanwhile:
                others.append(spawn(meanwhile))
                wait_until(lambda: waits.graph.contended or others[-1].done())
            return language_of(self, self("a").input_ids)

    nllb.__class__ = Translating
    assert nllb.encode_as("fra_Latn", lambda: nllb.encode_as("deu_Latn")) == "fra_Latn"
    assert others.pop().result(LIMIT) == "deu_Latn"
    assert nllb.encode_as("fra_Latn", lambda: setattr(nllb, "src_lang", "ita_Latn")) == "fra_Latn"
    others.pop().result(LIMIT)
    assert elsewhere(lambda: language_of(nllb, nllb("a").input_ids)) == "ita_Latn"


@pytest.mark.slow
def test_prompt_ids_beside_plain_calls(protected, tmp_path):
    tokenizer = whisper_tokenizer(tmp_path)
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer)
    requests = [{"language": name, "task": task} for name in ("fr", "de") for task in ("transcribe", "translate")]
    alone = [(processor.get_decoder_prompt_ids(**each), tokenizer("a").input_ids) for each in requests]
    encodings = [ids for _, ids in alone]
    assert len(set(map(str, encodings))) == len(requests)

    def ask(number):
        for _ in range(100):
            assert processor.get_decoder_prompt_ids(**requests[number]) == alone[number][0]
            assert tokenizer("a").input_ids in encodings

    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(ask, range(len(requests))))
    assert tokenizer("a").input_ids[:-2] == tokenizer.prefix_tokens


def test_a_language_set_for_everyone_is_seen_by_everyone(either, tmp_path):
    tokenizer = nllb_tokenizer(tmp_path)
    for language in LANGUAGES[:2]:
        elsewhere(setattr, tokenizer, "src_lang", language)
        assert language_of(tokenizer, tokenizer("a").input_ids) == tokenizer.src_lang == language
    tokenizer.src_lang = "ita_Latn"
    assert language_of(tokenizer, elsewhere(tokenizer, "a").input_ids) == "ita_Latn"
    for twin in (copy.deepcopy(tokenizer), pickle.loads(pickle.dumps(tokenizer))):
        assert twin("a") == tokenizer("a")


def test_languages_set_under_the_programs_own_lock_raise_no_warning(either, nllb):
    lock = threading.Lock()

    def encode(language):
        with lock:
            nllb.src_lang = language
            return language_of(nllb, nllb("a").input_ids)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode, LANGUAGES * 20)) == LANGUAGES * 20


def test_whisper_remembers_what_a_call_leaves_out(either, tmp_path):
    tokenizer = whisper_tokenizer(tmp_path)
    both = elsewhere(tokenizer.get_decoder_prompt_ids, language="french", task="translate")
    assert tokenizer.get_decoder_prompt_ids(language="french") == both
    with pytest.raises(ValueError, match="Unsupported language"):
        tokenizer.get_decoder_prompt_ids(language="elvish")
    assert elsewhere(tokenizer.get_decoder_prompt_ids, language="french") == both


class Counting(transformers.ProcessorMixin):
    def __init__(self):
        self.calls = 0

    def __call__(self, depth):
        self.calls += 1
        if depth:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self, depth - 1).result(LIMIT)
        return self.calls


def test_a_processor_that_takes_turns_may_call_itself_on_workers_and_be_pickled(either):
    processor = Counting()
    assert processor(2) == 3
    assert pickle.loads(pickle.dumps(processor))(0) == 4


def test_processors_that_store_nothing_run_in_parallel():
    kinds = [transformers.WhisperProcessor, transformers.CLIPProcessor, transformers.LlavaProcessor]
    assert [shared_processor._stores(kind) for kind in [*kinds, Counting]] == [False, False, False, True]
