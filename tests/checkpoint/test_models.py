"""Whatever is saved, from_pretrained gives every name its values back."""

import json
import runpy
import sys

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import ftsafe
from ftsafe.stress.models import tiny_llama, tiny_unet
from ftsafe.stress.trial import identical

pytestmark = [pytest.mark.every_stack, pytest.mark.filterwarnings("error::ftsafe.FtsafeWarning")]
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def saved(tensors, folder):
    """Return the names that are stored, and the ties."""
    index = json.loads(ftsafe.save_sharded(tensors, folder, "20KB").read_text())
    return index["weight_map"].keys(), index["metadata"].get("tied_weights")


def loaded_back(model, folder, loader=None):
    found, report = (loader or type(model)).from_pretrained(folder, output_loading_info=True)
    assert identical(dict(found.state_dict()), dict(model.state_dict())) and not any(report.values())
    return found


def tiny_t5():
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    )


def tiny_bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **sizes))


@pytest.mark.parametrize("form", [dict, iter], ids=["dict", "stream"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_state_dicts_ties_are_stored_under_each_name_in_any_order(tmp_path, form, reverse):
    model = tiny_llama(tie_word_embeddings=True)
    model.model.layers[1].mlp = model.model.layers[0].mlp
    names, ties = saved(form(sorted(model.state_dict().items(), reverse=reverse)), tmp_path)
    assert names == model.state_dict().keys() and len(ties) == 4
    model.config.save_pretrained(tmp_path)
    found = loaded_back(model, tmp_path)
    assert found.lm_head.weight is found.model.embed_tokens.weight


def test_a_model_drops_only_the_ties_that_it_declares_and_brings_its_configs(tmp_path, shims):
    model = tiny_llama(tie_word_embeddings=True).to(torch.bfloat16)
    model.model.layers[1].mlp = model.model.layers[0].mlp
    model.generation_config.max_new_tokens = 7
    config = model.config.to_dict()
    names, ties = saved(model, tmp_path)
    assert model.state_dict().keys() - names == {HEAD} and ties[HEAD] == EMBEDDING and len(ties) == 4
    assert model.config.to_dict() == config

    found = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    assert identical(found.state_dict(), model.state_dict()) and found.lm_head.weight is found.model.embed_tokens.weight
    assert found.generation_config.max_new_tokens == 7 and found.config.architectures == ["LlamaForCausalLM"]
    assert saved(found, tmp_path)[0] == names


@pytest.mark.parametrize("build", [tiny_t5, tiny_bert])
def test_other_architectures_load_back(tmp_path, build):
    model = build()
    names, ties = saved(model, tmp_path)
    assert set() < model.state_dict().keys() - names <= ties.keys() and set(ties.values()) <= names
    loaded_back(model, tmp_path)


def test_a_head_that_comes_before_its_embedding_is_the_one_dropped(tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    body = model.model
    del model.model
    model.model = body
    assert next(iter(model.state_dict())) == HEAD
    assert saved(model, tmp_path)[1] == {HEAD: EMBEDDING}
    loaded_back(model, tmp_path)


def test_a_tie_that_the_config_or_the_class_lacks_is_stored(tmp_path):
    unconfigured = tiny_llama(tie_word_embeddings=False)
    unconfigured.lm_head.weight = unconfigured.model.embed_tokens.weight
    assert saved(unconfigured, tmp_path)[0] == unconfigured.state_dict().keys()
    loaded_back(unconfigured, tmp_path)

    patched = tiny_llama(tie_word_embeddings=True)
    patched.model.norm.weight = torch.nn.Parameter(torch.arange(32.0))
    patched.model.layers[0].input_layernorm.weight = patched.model.norm.weight
    patched._tied_weights_keys = {"model.norm.weight": "model.layers.0.input_layernorm.weight"}
    saved(patched, tmp_path)
    loaded_back(patched, tmp_path)


@pytest.mark.parametrize("build", [lambda: tiny_llama(tie_word_embeddings=True), tiny_t5], ids=["llama", "t5"])
def test_a_head_that_was_untied_keeps_its_values(tmp_path, build):
    model = build()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    if model.config.is_encoder_decoder and transformers.__version__ < "5":
        with pytest.raises(ValueError, match=r"ties 'lm_head\.weight'"):
            saved(model, tmp_path)
    else:
        saved(model, tmp_path)
        loaded_back(model, tmp_path)
    assert model.config.tie_word_embeddings


def test_a_class_that_ties_its_own_way_has_every_name_stored(tmp_path):
    class OwnWay(transformers.LlamaForCausalLM):
        def tie_weights(self, *args, **kwargs):
            super().tie_weights(*args, **kwargs)

    model = OwnWay(tiny_llama(tie_word_embeddings=True).config)
    assert saved(model, tmp_path) == (model.state_dict().keys(), {HEAD: EMBEDDING})
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    saved(model, tmp_path)
    loaded_back(model, tmp_path)


def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    model, wrapped = tiny_llama(tie_word_embeddings=True), tiny_llama(tie_word_embeddings=True)
    wrapped.model = torch.compile(wrapped.model, backend="eager")
    assert HEAD not in saved(torch.compile(torch.nn.DataParallel(wrapped), backend="eager"), tmp_path)[0]
    loaded_back(model, tmp_path)

    extended = torch.nn.DataParallel(torch.nn.Linear(2, 2, bias=False))
    extended.scale = torch.nn.Parameter(torch.ones(1))
    assert saved(extended, tmp_path)[0] == {"scale", "module.weight"}


def test_a_plain_module_declares_no_ties_and_has_no_config(tmp_path):
    layer = torch.nn.Linear(2, 2, bias=False)
    model = torch.nn.Sequential(layer, layer)
    model.config = {"width": 2}
    assert saved(model, tmp_path) == ({"0.weight", "1.weight"}, {"1.weight": "0.weight"})
    assert not (tmp_path / "config.json").exists()


def test_a_models_own_code_goes_with_it(tmp_path, monkeypatch):
    (code := tmp_path / "own_llama.py").write_text(
        "from transformers import LlamaForCausalLM\nclass OwnLlama(LlamaForCausalLM): ...\n"
    )
    monkeypatch.setitem(sys.modules, "own_llama", module := type(sys)("own_llama"))
    vars(module).update(runpy.run_path(str(code), run_name="own_llama"))
    module.OwnLlama.register_for_auto_class("AutoModelForCausalLM")
    saved(module.OwnLlama(tiny_llama().config), folder := tmp_path / "saved")
    assert (folder / code.name).read_text() == code.read_text()
    assert json.loads((folder / "config.json").read_text())["auto_map"] == {
        "AutoModelForCausalLM": "own_llama.OwnLlama"
    }


def test_a_diffusers_model_gets_the_file_names_that_its_loader_reads(tmp_path):
    pytest.importorskip("diffusers")
    model = tiny_unet()
    for size in ("20KB", "1GB"):
        assert ftsafe.save_sharded(model, tmp_path, size).name == "diffusion_pytorch_model.safetensors.index.json"
        loaded_back(model, tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


def test_adapters_are_refused_until_they_are_merged(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    for each in (model, model.get_base_model()):
        with pytest.raises(ValueError, match="PEFT adapters"):
            saved(each, tmp_path)
    saved(merged := model.merge_and_unload(), tmp_path)
    loaded_back(merged, tmp_path)
