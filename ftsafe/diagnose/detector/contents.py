"""Changes inside a dict or a list that is an attribute of a model or its kin.

Caches, logs and tables with an entry for each request are correct, and look much the same. So this counts only
replacing what another request has stored, and emptying what another has added to.
"""

import threading
from collections import deque
from functools import partial
from types import FrameType

from ftsafe._code.resolver import UNKNOWN, item_of, targets, value_of
from ftsafe._torch import watched
from ftsafe.diagnose.detector import history
from ftsafe.diagnose.detector.events import Handler
from ftsafe.diagnose.detector.objects import changed, kind_of
from ftsafe.diagnose.detector.sites import Site
from ftsafe.diagnose.detector.weights import writer_at

_MOST_ITEMS = 1000
"""Of one object. Each is remembered for as long as the object lives."""


def changer_at(site: Site) -> Handler:
    return partial(_changing, site, writer_at(site))


def _changing(site: Site, write_tensor: Handler, frame: FrameType) -> object:
    found = targets(site.owner, frame)
    if len(found) != 1 or not issubclass(type(container := found[0].value), dict | list | deque):
        return site.action == "store item" and write_tensor(frame)
    owner, name = found[0].trail[-1] if found[0].is_exact and found[0].trail else (None, "")
    if not (name and kind_of(owner)) or frame.f_code.co_name == "__init__":
        return False
    if site.action == "append":  # each of these agrees with the others
        changed(frame, owner, name, "more", item=f"{name}[]")
    elif site.action == "clear":
        if issubclass(type(container), list):
            changed(frame, owner, name, UNKNOWN, None, item=f"{name}[]")
    elif (key := history.comparable(raw := value_of(site.name, frame))) is not UNKNOWN and key != threading.get_ident():
        is_found = watched.is_constant(raw) and issubclass(type(container), dict)
        new, old = (
            value_of(site.value, frame),
            dict.get(container, raw, UNKNOWN) if is_found else item_of(container, raw),
        )
        if len(history.state.records[owner].versions) < _MOST_ITEMS:
            changed(frame, owner, name, new, old, item=f"{name}[{hash(key)}]")
        else:
            history.note("unwatched", f"all items of {type(owner).__name__}.{name}")
    return True
