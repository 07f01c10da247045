import os

import pytest
from hypothesis import HealthCheck, settings

import ftsafe

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def shims():
    """Every shim on, for one test."""
    with ftsafe.patched():
        yield
