import runpy
import sys

import pytest

import ftsafe
from ftsafe.stress.models import tiny_llama
from ftsafe.stress.scenarios._sharing import word_tokenizer
from support import CHECKOUT


def serve(monkeypatch, folder):
    monkeypatch.setattr(sys, "argv", ["serve.py", "--generator", str(folder), "--encoder", str(folder)])
    try:
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(CHECKOUT / "examples" / "serve.py"), run_name="__main__")
    finally:
        ftsafe.uninstall()
    return ended.value.code


def test_the_service_agrees_with_its_serial_run(monkeypatch, tmp_path, capsys):
    tiny_llama().save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    assert serve(monkeypatch, tmp_path) == 0
    assert "0 of 18 answers differ" in capsys.readouterr().out


def test_requests_that_all_fail_alike_are_no_success(monkeypatch, tmp_path, capsys):
    assert serve(monkeypatch, tmp_path) == 1
    assert "18 requests failed even one at a time" in capsys.readouterr().out
