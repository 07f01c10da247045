"""The records of the shims for tokenizers. They load with `import ftsafe.auto`, so nothing else belongs here."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim("tokenizers.gil", ("importlib",), "Before 0.23, importing tokenizers turns the GIL back on."),
    Shim(
        "tokenizers.already_borrowed",
        ("tokenizers",),
        'Before 0.23, a decode beside an encode on one tokenizer raises "Already borrowed".',
    ),
)
