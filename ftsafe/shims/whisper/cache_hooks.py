"""openai-whisper keeps a decode's cache, and a transcript's alignment, in hooks on the shared layers.

They are private, since a request that is still detecting its language has no hooks of its own to tell them from.
"""

from functools import partial
from types import ModuleType

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Patch
from ftsafe._settings import hooks

_FUNCTIONS = {
    ("whisper.model", "install_hooks"),
    ("whisper.decoding", "cleanup_caching"),
    ("whisper.timing", "find_alignment"),
}


def apply(module: ModuleType, patch: Patch) -> None:
    if not hasattr(getattr(module, "Whisper", None), "install_kv_cache_hooks"):
        raise NotNeeded("this is another package of that name")
    hooks.private.update(_FUNCTIONS)
    patch.on_undo(partial(hooks.private.difference_update, _FUNCTIONS))
