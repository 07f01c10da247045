"""What is known of sentence-transformers' models, for `_models.facts`."""

from ftsafe._models import facts
from ftsafe._models.facts import KnownStore, never

facts.stores.append(KnownStore("", "_method_signature_cache", matters=never))  # every call would store the same
