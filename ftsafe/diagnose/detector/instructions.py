"""Chooses the instructions that are watched: the program's, and those of the libraries' setters and known swaps."""

import re
import sys
from dis import opmap
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType

from ftsafe.diagnose.detector.contents import changer_at
from ftsafe.diagnose.detector.events import Handler, Plan, planner
from ftsafe.diagnose.detector.objects import is_a_watched_method, reader_at
from ftsafe.diagnose.detector.origins import PROGRAM, Origin, module_of, shim_for
from ftsafe.diagnose.detector.process_state import swapper_at
from ftsafe.diagnose.detector.sites import sites_in
from ftsafe.diagnose.detector.weights import writer_at

_SETTER = re.compile(r"_?set_\w+")
_STORES = {opmap[name] for name in ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL")}


@planner
def _plan(frame: FrameType, origin: Origin, plan: Plan) -> None:
    code, is_programs = frame.f_code, origin in PROGRAM
    if sys.version_info < (3, 13) and "locals" in code.co_names:  # to look at the frame would refill that dict
        return
    merges = code.co_name in ("merge", "unmerge") and module_of(frame).startswith("peft.")
    is_function = bool(code.co_flags & CO_OPTIMIZED)
    is_a_setter = origin == "library" and (_SETTER.fullmatch(code.co_name) or shim_for(frame))
    if not (origin == "user" or (is_function and (is_programs or merges or is_a_setter))):
        return
    reads_itself = is_programs and is_a_watched_method(frame)
    if origin == "package" and not reads_itself and not _may_store(code):
        return
    handler: Handler | None
    for site in sites_in(code):
        if site.action == "load":
            handler = reader_at(site, code) if reads_itself else None
        elif not site.variable and site.action != "store global":
            handler = None
        elif site.action in ("store item", "append", "clear"):
            handler = changer_at(site) if is_programs or merges else None
        elif site.action == "in place" or site.name.text == "data":
            handler = writer_at(site) if is_programs or merges else None
        else:
            handler = swapper_at(site, is_programs=is_programs)
        if handler is not None:
            plan.sites[site.offset] = handler


def _may_store(code: CodeType) -> bool:
    """A quick look, since an application runs thousands of its packages' functions."""
    return not _STORES.isdisjoint(code.co_code[::2]) or not {"setattr", "clear", "data"}.isdisjoint(code.co_names)
