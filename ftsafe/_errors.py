"""What ftsafe raises and warns with."""


class ShimError(RuntimeError):
    """A shim found its target in a shape that it does not know. Reaches the user only under `strict=True`."""


class NotNeeded(Exception):
    """Raised by a shim whose hazard does not exist in this version or build. Never reaches the user."""


class FtsafeWarning(RuntimeWarning):
    """ftsafe could not keep its promise for one call, or sees a hazard that it cannot mend."""
