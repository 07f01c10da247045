"""The oracle for an import that turns the GIL on."""

import os
import subprocess
import sys
import sysconfig

from ftsafe.stress import Trial


def check_import(trial: Trial, library: str) -> None:
    """It takes a process of its own, since the runner keeps the GIL off by force."""
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        trial.skip("this Python always has the GIL")
    program = "import ftsafe.auto; " * trial.shimmed + f"import sys, {library}; sys.exit(sys._is_gil_enabled())"
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON_GIL", "FTSAFE_"))}
    done = subprocess.run([sys.executable, "-c", program], env=plain, capture_output=True)
    trial.expect(done.returncode == 0, f"importing {library} turned the GIL on")
