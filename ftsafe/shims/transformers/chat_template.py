"""A compiled chat template is cached for the process, and tracks the assistant's text on one shared object.

The tracker's two lists become per-thread.
"""

from threading import local
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._process.fork import LeafLock

_TRACKED = ("_rendered_blocks", "_generation_indices")
_lock = LeafLock()


class _PerThread(local):
    value: Any = None

    def __get__(self, tracker: object, kind: type | None = None) -> Any:
        return self.value

    def __set__(self, tracker: object, value: Any) -> None:
        self.value = value


def apply(module: ModuleType, patch: Patch) -> None:
    name = "_cached_compile_jinja_template"
    name = name if hasattr(module, name) else "_compile_jinja_template"
    expect(module, name, *_TRACKED)

    def tracking_per_thread(compile_template: Function) -> Function:
        def compile_for_threads(*args: Any, **kwargs: Any) -> Any:
            template = compile_template(*args, **kwargs)
            for extension in template.environment.extensions.values():
                kind = type(extension)  # defined anew for each template
                with _lock:
                    for attribute in (vars(extension).keys() & _TRACKED) - vars(kind).keys():
                        setattr(kind, attribute, _PerThread())
            return template

        for control in ("cache_clear", "cache_info"):
            if hasattr(compile_template, control):
                setattr(compile_for_threads, control, getattr(compile_template, control))
        return compile_for_threads

    patch.wrap(module, name, tracking_per_thread)
