"""`import ftsafe.auto` turns the shims on, honouring FTSAFE_ONLY and FTSAFE_SKIP."""

from ftsafe._control import install

install()
