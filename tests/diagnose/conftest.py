import sys

import pytest


@pytest.fixture
def races():
    """The races that the detector finds during one test."""
    if sys.version_info < (3, 12):
        pytest.skip("the detector needs sys.monitoring")
    from ftsafe.diagnose.detector.report import Findings
    from ftsafe.diagnose.detector.session import watching

    findings = Findings()
    with watching(findings.add, findings.problems.append):
        yield findings.races
    assert findings.problems == []
