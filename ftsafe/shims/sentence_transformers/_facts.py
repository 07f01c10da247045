"""What is known of sentence-transformers' models, for `_models.facts`."""

from ftsafe._models import facts
from ftsafe._models.facts import KnownStore, never

facts.stores.append(KnownStore("", "_method_signature_cache", matters=never))  # every call would store the same
facts.changes["sentence_transformers"] = (
    r"(add|load|set|delete|enable|disable)_adapters?|set_pooling_include_prompt|gradient_checkpointing_enable"
)
