"""Before 0.23, tokenizers' extension turns the GIL on.

Rust already keeps its objects whole without the GIL: a thread that would change one that is in use gets "Already
borrowed", as it does with the GIL, and `already_borrowed` mends that.
"""

from __future__ import annotations

from ftsafe.shims._gil import expect_free_threading, vouch_for

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from types import ModuleType

    from ftsafe._patching.patch import Patch


def apply(importlib: ModuleType, patch: Patch) -> None:
    expect_free_threading()
    vouch_for(patch, "tokenizers.tokenizers")
