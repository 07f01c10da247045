import torch

from ftsafe.stress.models import VOCABULARY, tiny_llama, token_ids
from support import CHECKOUT, run_python


def test_the_threaded_run_is_byte_identical_to_the_serial_one_and_loads(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    source, output = tmp_path / "source", tmp_path / "output"
    original = tiny_llama(tie_word_embeddings=True, initializer_range=0.02)
    original.save_pretrained(source)
    letters = Tokenizer(models.BPE({chr(code): code for code in range(VOCABULARY)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(source)

    watched = ["-m", "ftsafe", "run", "--detect"]  # which must find no race
    done = run_python(
        *watched, CHECKOUT / "examples" / "quantize.py", output, "--model", source, "--workers", 3, "--check"
    )
    assert done.returncode == 0 and "byte-identical" in done.stdout, done.stderr
    assert "14/14" in done.stderr

    quantized = AutoModelForCausalLM.from_pretrained(output)
    assert len(quantized.model.layers[1].mlp.up_proj.weight[0].unique()) <= 15
    before, after = (model(token_ids(0)).logits for model in (original, quantized))
    assert 0 < torch.dist(before, after) < 0.1 * before.norm()
