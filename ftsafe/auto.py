"""`import ftsafe.auto` turns the shims on, honouring FTSAFE_ONLY and FTSAFE_SKIP.

The modules that this loads do without `typing`, `threading` and `warnings`, which would double its cost.
"""

from ftsafe._control import install

install()
