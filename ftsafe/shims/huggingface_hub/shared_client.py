"""`close_session()` still makes way for a new client, but one that other threads have is closed when they let it go."""

import threading
from copy import copy
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary, finalize

from ftsafe._patching.patch import Function, Patch, expect, expect_parameters
from ftsafe._process.interrupts import pass_on_interruption

_CLIENT = "_GLOBAL_CLIENT"


class _Use:
    """Keeps a thread's last client alive until it takes another or ends: a response that streams does not."""

    client: Any = None


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "get_session", _CLIENT)
    expect(module, "close_session", _CLIENT, "close", "logger")
    expect_parameters(module, "close_session")
    own, uses = threading.local(), WeakValueDictionary[int, _Use]()

    def noting_the_user(stock: Function) -> Function:
        def get_session(*args: Any, **kwargs: Any) -> Any:
            if (use := getattr(own, "use", None)) is None:
                use = own.use = uses[threading.get_ident()] = _Use()
            # This notes the client and then looks at the global, and `close_session` does the reverse.
            use.client = stock(*args, **kwargs)
            while use.client is not vars(module)[_CLIENT]:
                use.client = stock(*args, **kwargs)
            return use.client

        return get_session

    def close_session() -> None:
        client, vars(module)[_CLIENT] = vars(module)[_CLIENT], None
        if client is None:
            return
        if any(use.client is client and use is not getattr(own, "use", None) for use in uses.copy().values()):
            finalize(client, _close, copy(client), module.logger)  # the copy has the same connections
        else:
            _close(client, module.logger)

    patch.redirect(module, "get_session", noting_the_user)
    patch.redirect(module, "close_session", lambda stock: close_session)


def _close(client: Any, logger: Any) -> None:
    try:
        client.close()
    except Exception as error:  # upstream never lets one out
        pass_on_interruption(error)
        logger.warning("The hub's client could not be closed: %s", error)
