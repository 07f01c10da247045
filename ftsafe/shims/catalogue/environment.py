from ftsafe.core.shim import Shim

SHIMS: tuple[Shim, ...] = ()
