import socket
from pathlib import Path

import pytest

from ftsafe.stress.models import tiny_llama
from ftsafe.stress.trial import identical
from support import run_python


@pytest.mark.slow
@pytest.mark.every_stack
def test_two_gloo_ranks_write_what_from_pretrained_loads_and_fail_together(tmp_path):
    from transformers import AutoModelForCausalLM

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = run_python(
        *launcher, Path(__file__).with_name("ranks_program.py"), tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert (done.returncode, done.stdout.strip()) == (0, "rank 0 saw it through"), done.stderr

    expected = tiny_llama(vocab_size=127, intermediate_size=33, tie_word_embeddings=True).state_dict()
    for folder in ("fsdp", "alone0"):
        model, report = AutoModelForCausalLM.from_pretrained(tmp_path / folder, output_loading_info=True)
        assert identical(model.state_dict(), expected) and not any(report.values())
        assert model.lm_head.weight is model.model.embed_tokens.weight
