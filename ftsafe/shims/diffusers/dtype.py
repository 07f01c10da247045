"""`ModelMixin.from_pretrained` builds and fills a model under `torch.set_default_dtype`, which is process-wide."""

from types import ModuleType

from ftsafe._patching.patch import Patch, expect
from ftsafe.shims._loading import with_private_dtype


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module.ModelMixin, "from_pretrained", "set_default_dtype")
    patch.redirect(module.ModelMixin, "from_pretrained", with_private_dtype)
