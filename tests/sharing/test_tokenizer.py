import copy
import functools
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import transformers
from tokenizers import normalizers, processors

import ftsafe
from ftsafe._sync import waits
from ftsafe.shims.transformers import _backends
from ftsafe.stress.scenarios._sharing import WORDS, word_backend, word_tokenizer
from support import LIMIT, elsewhere, spawn, wait_until

pytestmark = pytest.mark.every_stack
TEXT = f"{WORDS} </s> The <new>"


def pausing(tokenizer, *args, **kwargs):
    transformers.PreTrainedTokenizerFast.set_truncation_and_padding(tokenizer, *args, **kwargs)
    if kwargs["max_length"] == 2:
        tokenizer.arrived.set()
        assert tokenizer.go_on.wait(LIMIT)


class Pausing(transformers.PreTrainedTokenizerFast):
    set_truncation_and_padding = pausing

    def _switch_to_input_mode(self):
        if getattr(self, "languages", None):
            self._tokenizer.post_processor = processors.TemplateProcessing("eng $A", special_tokens=[("eng", 3)])

    def _switch_to_target_mode(self):
        self._tokenizer.post_processor = processors.TemplateProcessing("fra $A", special_tokens=[("fra", 4)])


@contextmanager
def busy(tokenizer, **text):
    """Another thread is half way through a call that truncates to two tokens."""
    tokenizer.arrived, tokenizer.go_on = threading.Event(), threading.Event()
    call = spawn(tokenizer, **(text or {"text": TEXT}), truncation=True, max_length=2)
    assert tokenizer.arrived.wait(LIMIT)
    try:
        yield
    finally:
        tokenizer.go_on.set()
    assert len(call.result(LIMIT)["input_ids"]) == 2


ENTRIES = {
    "call": lambda tokenizer: tokenizer([TEXT, "fox"], padding=True, padding_side="left").data,
    "split": lambda tokenizer: tokenizer(TEXT, split_special_tokens=True).data,
    "overflow": lambda tokenizer: tokenizer(TEXT, truncation=True, max_length=4, return_overflowing_tokens=True).data,
    "encode": lambda tokenizer: tokenizer.encode(TEXT, "fox"),
    "tokenize": lambda tokenizer: tokenizer.tokenize(TEXT),
    "chat": lambda tokenizer: tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], chat_template=CHAT),
    "decode": lambda tokenizer: tokenizer.decode([5, 6, 2]),
}
CHAT = "{{ messages[0].content }}"


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
def test_each_entry_runs_beside_a_call_with_other_options(gated, entry):
    tokenizer = word_tokenizer(Pausing)
    alone = entry(tokenizer)
    with busy(tokenizer):
        assert elsewhere(entry, tokenizer) == alone


def test_encode_is_in_source_mode_beside_a_call_in_target_mode(gated):
    tokenizer = word_tokenizer(Pausing)
    tokenizer.languages = True
    with busy(tokenizer, text_target=TEXT):
        assert tokenizer.encode("the") == [3, 5]
        assert tokenizer(text_target="the")["input_ids"] == [4, 5]
        assert tokenizer.encode("the") == [3, 5]


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["<new>"]),
        lambda tokenizer: tokenizer.add_special_tokens({"sep_token": "<new>"}),
        lambda tokenizer: tokenizer.backend_tokenizer.add_tokens(["<new>"]),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.Lowercase()),
        lambda tokenizer: tokenizer._switch_to_target_mode(),
    ],
)
def test_spares_follow_a_change(gated, change):
    tokenizer = word_tokenizer(Pausing)
    with busy(tokenizer):
        before = tokenizer.encode(TEXT)
    change(tokenizer)
    after = tokenizer.encode(TEXT)
    with busy(tokenizer):
        assert tokenizer.encode(TEXT) == after != before


def test_spares_are_made_only_under_contention_and_reused(gated, monkeypatch):
    made, make = [], _backends.Lease._copy
    monkeypatch.setattr(_backends.Lease, "_copy", lambda *args: made.append(1) or make(*args))
    tokenizer = word_tokenizer(Pausing)
    for entry in ENTRIES.values():
        entry(tokenizer)
    assert not made
    with busy(tokenizer):
        for entry in ENTRIES.values():
            entry(tokenizer)
    assert len(made) == 1


def test_with_no_spare_left_a_call_waits_for_the_tokenizer(gated, monkeypatch):
    monkeypatch.setattr(_backends, "MAX_SPARES", 0)
    tokenizer = word_tokenizer(Pausing)
    alone = tokenizer.encode(TEXT)
    with busy(tokenizer):
        waiting = spawn(tokenizer.encode, TEXT)
        wait_until(lambda: waits.graph.contended)
    assert waiting.result(LIMIT) == alone


@pytest.mark.parametrize("spares", [0, 1])
def test_a_lone_call_of_a_library_class_keeps_its_options_when_another_arrives(gated, monkeypatch, spares):
    monkeypatch.setattr(_backends, "MAX_SPARES", spares)
    tokenizer = word_tokenizer()
    alone = tokenizer(TEXT).data
    tokenizer.set_truncation_and_padding = functools.partial(pausing, tokenizer)
    with busy(tokenizer):
        second = spawn(tokenizer, TEXT)
        wait_until(second.done if spares else lambda: waits.graph.contended)
    assert second.result(LIMIT).data == alone


def test_a_lone_thread_leaves_the_same_pickle_copy_and_files(tmp_path):
    def traces(folder):
        tokenizer = word_tokenizer()
        tokenizer(TEXT, truncation=True, max_length=5)
        tokenizer.save_pretrained(folder)
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        return files, len(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer).backend_tokenizer.to_str()

    stock = traces(tmp_path / "stock")
    with ftsafe.patched(only="tokenizers, transformers.shared_tokenizer"):
        assert traces(tmp_path / "shimmed") == stock


@pytest.mark.filterwarnings("ignore:`as_target_tokenizer` is deprecated")
def test_as_target_tokenizer_covers_its_own_workers_and_no_bystander(gated):
    tokenizer = word_tokenizer(Pausing)
    if not hasattr(type(tokenizer), "as_target_tokenizer"):
        pytest.skip("transformers 5 has no as_target_tokenizer")
    tokenizer.languages = True
    with ThreadPoolExecutor(1) as pool, tokenizer.as_target_tokenizer():
        assert elsewhere(tokenizer, "the")["input_ids"] == [3, 5]
        assert pool.submit(tokenizer, "the").result(LIMIT)["input_ids"] == [4, 5]
        assert tokenizer("the")["input_ids"] == [4, 5]


def test_a_subclass_runs_as_itself_beside_another_call(gated):
    selves, closed = [], []

    class Owning(Pausing):
        def __call__(self, *args, **kwargs):
            selves.append(id(self))
            return super().__call__(*args, **kwargs)

        def __del__(self):
            closed.append(id(self))

    tokenizer = word_tokenizer(Owning)
    with busy(tokenizer):
        assert len(elsewhere(tokenizer, WORDS)["input_ids"]) == 9
    identity = id(tokenizer)
    assert (selves, closed) == ([identity] * 2, [])
    del tokenizer
    wait_until(lambda: gc.collect() >= 0 and closed)
    assert closed == [identity]


def test_a_subclass_that_stores_on_itself_takes_turns_and_keeps_it(gated):
    class Remembering(Pausing):
        texts = ()

        def __call__(self, text, **options):
            before = self.texts
            encoding = super().__call__(text, **options)
            self.texts = (*before, text)
            return encoding

    tokenizer = word_tokenizer(Remembering)
    with busy(tokenizer):
        second = spawn(tokenizer, "fox")
        wait_until(lambda: waits.graph.contended)
    second.result(LIMIT)
    assert tokenizer.texts == (TEXT, "fox")


def test_a_call_on_a_spare_sees_the_tokens_that_it_adds_and_leaves_them(gated):
    class Growing(Pausing):
        def set_truncation_and_padding(self, *args, **kwargs):
            super().set_truncation_and_padding(*args, **kwargs)
            if kwargs["max_length"] == 3:
                self._tokenizer.add_tokens(["<new>"])

    tokenizer = word_tokenizer(Growing)
    new = len(tokenizer)
    with busy(tokenizer):
        assert tokenizer("<new> " * 4, truncation=True, max_length=3)["input_ids"] == [new] * 3
    assert tokenizer.encode("<new>") == [new]


def test_a_lone_call_that_hands_off_its_work_leaves_the_backend_as_on_stock(gated):
    class Offloading(Pausing):
        def __call__(self, *args, **kwargs):
            self.languages = True
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(super().__call__, *args, **kwargs).result(LIMIT)

    tokenizer = word_tokenizer(Offloading)
    tokenizer(WORDS, truncation=True, max_length=4)
    assert tokenizer.backend_tokenizer.encode(WORDS).ids == [3, 5, 6, 7]


def test_a_thread_that_starts_half_way_through_a_call_leaves_it_its_options(gated):
    class Starting(transformers.PreTrainedTokenizerFast):
        def set_truncation_and_padding(self, *args, **kwargs):
            super().set_truncation_and_padding(*args, **kwargs)
            if kwargs["max_length"] is None:
                with ThreadPoolExecutor(1) as pool:
                    assert len(pool.submit(self.encode, WORDS, truncation=True, max_length=2).result(LIMIT)) == 2

    assert word_tokenizer(Starting)(WORDS).data == word_tokenizer()(WORDS).data


def test_nllb_encodes_sources_in_parallel_and_targets_alone(gated):
    nllb = getattr(transformers, "NllbTokenizerFast", transformers.NllbTokenizer)

    class Translating(nllb):
        set_truncation_and_padding = pausing

    tokenizer = Translating(tokenizer_object=word_backend(), src_lang="eng_Latn", tgt_lang="fra_Latn")
    source, target = tokenizer("fox").data, tokenizer(text_target="fox").data
    assert source != target
    with busy(tokenizer):
        assert elsewhere(tokenizer, "fox").data == source
        waiting = spawn(tokenizer, text_target="fox")
        wait_until(lambda: waits.graph.contended)
    assert waiting.result(LIMIT).data == target


def test_a_python_tokenizer_runs_beside_itself(gated):
    class Reentering(transformers.ByT5Tokenizer):
        def _tokenize(self, text):
            return super()._tokenize(text * (len(elsewhere(self.encode, "b")) if text == "a" else 1))

    assert Reentering().tokenize("a") == ["a", "a"] and len(Reentering().encode("a")) == 3
