"""Before 0.23, importing tokenizers turns the GIL back on."""

import tokenizers

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gil import check_import


def scenario(trial: Trial) -> None:
    check_import(trial, tokenizers.__name__)
