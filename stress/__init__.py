"""The stress suite: scenarios that show each race on the stock libraries, and its absence under ftsafe."""

from ftsafe.stress.trial import Trial

__all__ = ["Trial"]
