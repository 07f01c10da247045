"""`import ftsafe.auto` turns the shims on, honouring FTSAFE_ONLY and FTSAFE_SKIP.

The modules that this loads do without the lock manager, and without `typing`, `threading`, `warnings`, `collections`,
`functools` and `contextlib`, which together would triple its cost.
"""

from ftsafe._control import install

install()
