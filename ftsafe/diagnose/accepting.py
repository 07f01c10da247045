"""The comment that accepts a known race, for the detector and for the audit."""

import re

_COMMENT = re.compile(r"#\s*ftsafe\s*:\s*accept\b", re.IGNORECASE)


def is_accepted_in_source(line: str) -> bool:
    return _COMMENT.search(line) is not None
