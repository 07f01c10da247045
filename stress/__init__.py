"""The stress suite: scenarios that show each race on the stock libraries, and its absence under ftsafe.

Names load on first use, because pytest imports this package in every run to reach the plugin.
"""

_HOMES = {
    "Trial": "ftsafe.stress.trial",
    "explore": "ftsafe.stress.explorer.api",
    "Exploration": "ftsafe.stress.explorer.findings",
    "Failure": "ftsafe.stress.explorer.findings",
    "TokenError": "ftsafe.stress.explorer.tokens",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ftsafe.stress.explorer.api import explore as explore
    from ftsafe.stress.explorer.findings import Exploration as Exploration
    from ftsafe.stress.explorer.findings import Failure as Failure
    from ftsafe.stress.explorer.tokens import TokenError as TokenError
    from ftsafe.stress.trial import Trial as Trial
else:
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(__import__(_HOMES[name], fromlist=[name]), name)
