"""Notice state that lasts from one call to the next. Turns keep calls apart, but one thread still gets another's."""

from threading import local

from ftsafe._code.reach import reach
from ftsafe._errors import warn
from ftsafe._models.history import History


class _Thread(local):
    def __init__(self) -> None:
        self.token = object()  # an id may be a dead thread's


_thread = _Thread()


def warn_if_state_lasts(history: History, entry: str, stored: dict[str, bool]) -> None:
    """`stored` has the attributes that a call stored, and whether it made the new value from the old."""
    for name, is_update in stored.items():
        thread, was_update = history.last_stores.get(name, (_thread.token, False))
        history.last_stores[name] = _thread.token, is_update
        if not name or thread is _thread.token or "lasting" in history.warnings:
            continue
        lasts = (is_update and was_update) or _is_left_for_another_method(history, entry, name)
        if lasts and history.is_first_warning("lasting"):
            warn(
                f"{history.name} keeps {name} from one call to the next, and several threads call it. Their calls take "
                "turns, but each goes on from what another thread left. Give each thread its own with "
                f"ftsafe.per_thread(obj).get(). If it is only a cache, say so: ftsafe.share(obj, harmless=[{name!r}])."
            )


def _is_left_for_another_method(history: History, entry: str, name: str) -> bool:
    """As when `set_image` stores what `predict` reads."""
    kind = type(history.target())
    others = [reach(kind, each.entry) for each in list(history.signatures.values()) if each.entry != entry]
    return any(
        any(name in path for path in other.loads) and not any(name in store.path for store in other.stores)
        for other in others
    )
