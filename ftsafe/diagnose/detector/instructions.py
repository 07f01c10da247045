"""Chooses the instructions that are watched: the user's, and those of the libraries' setters and known swaps."""

import re
import sys
from inspect import CO_OPTIMIZED
from types import FrameType

from ftsafe.diagnose.detector.events import Handler, Plan, planner
from ftsafe.diagnose.detector.objects import reader_at
from ftsafe.diagnose.detector.origins import Origin, module_of, shim_for
from ftsafe.diagnose.detector.process_state import swapper_at
from ftsafe.diagnose.detector.sites import sites_in
from ftsafe.diagnose.detector.weights import writer_at

_SETTER = re.compile(r"_?set_\w+")


@planner
def _plan(frame: FrameType, origin: Origin, plan: Plan) -> None:
    code, is_users = frame.f_code, origin == "user"
    if sys.version_info < (3, 13) and "locals" in code.co_names:  # to look at the frame would refill that dict
        return
    merges = code.co_name in ("merge", "unmerge") and module_of(frame).startswith("peft.")
    is_function = bool(code.co_flags & CO_OPTIMIZED)
    if not (is_users or merges or (is_function and (_SETTER.fullmatch(code.co_name) or shim_for(frame)))):
        return
    handler: Handler | None
    for site in sites_in(code):
        if site.action == "load":
            handler = reader_at(site, frame) if is_users else None
        elif site.action == "in place" or site.name.text == "data":
            handler = writer_at(site) if site.variable and (is_users or merges) else None
        else:
            handler = swapper_at(site) if site.variable or (site.action == "store global" and not is_users) else None
        if handler is not None:
            plan.sites[site.offset] = handler
