"""The libraries whose models ftsafe is tested on."""

import sys

CORE = ("torch", "accelerate", "transformers", "peft", "diffusers")
"""Those whose versions are pinned in every stack, and reported."""
LIBRARIES = (*CORE, "sentence_transformers")


def is_from_a_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES


def is_third_party(module_name: object) -> bool:
    """Say whether a module is the program's own, or from a package that ftsafe knows nothing about."""
    package = str(module_name).partition(".")[0]
    return package not in LIBRARIES and package != "numpy" and package not in sys.stdlib_module_names


def home_of_class(kind: type) -> str:
    """A class that was made by `type()` in bare globals has no module."""
    return str(getattr(kind, "__module__", ""))


def is_installed(module_name: str) -> bool:
    """Say whether a module that has been imported is from an installed package, and so not the program's own."""
    return "site-packages" in str(getattr(sys.modules.get(module_name), "__file__", ""))
