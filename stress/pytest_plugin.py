"""The pytest plugin. Every pytest run imports this file, so it does nothing more until it is asked to."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ftsafe")
    group.addoption("--ftsafe", action="store_true", help="turn ftsafe's shims on, and do what --ftsafe-check does")
    group.addoption(
        "--ftsafe-check", action="store_true", help="fail any test that leaves a watched process-wide setting changed"
    )
    group.addoption("--ftsafe-detect", action="store_true", help="fail any test during which a race is found")
    group.addoption("--ftsafe-json", metavar="FILE", help="with --ftsafe-detect: write the races there too")
    group.addoption(
        "--ftsafe-accept",
        action="append",
        default=[],
        metavar="PLACE",
        help="with --ftsafe-detect: a known race, as FILE:LINE or FILE:FUNCTION",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # As early as possible: a conftest.py may already load a model or start threads.
    _detect_races(early_config, early_config.known_args_namespace)
    if getattr(early_config.known_args_namespace, "ftsafe", False):
        _turn_shims_on(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ftsafe_allow_changes: this test may leave process-wide settings changed")
    _detect_races(config, config.option)
    if config.getoption("ftsafe"):
        _turn_shims_on(config)
    if config.getoption("ftsafe") or config.getoption("ftsafe_check"):
        from ftsafe.stress.leak_check import LeakCheck

        config.pluginmanager.register(LeakCheck(config), "ftsafe-check")


def _detect_races(config: pytest.Config, options: object) -> None:
    json, accept = getattr(options, "ftsafe_json", None), getattr(options, "ftsafe_accept", [])
    if not getattr(options, "ftsafe_detect", False):
        if json or accept:
            raise pytest.UsageError("--ftsafe-json and --ftsafe-accept go with --ftsafe-detect")
    elif not config.pluginmanager.has_plugin("ftsafe-detect"):
        from ftsafe.stress.race_check import RaceCheck

        try:
            config.pluginmanager.register(RaceCheck(config, json, accept), "ftsafe-detect")
        except (RuntimeError, ValueError) as error:
            raise pytest.UsageError(f"--ftsafe-detect: {error}") from None


def _turn_shims_on(config: pytest.Config) -> None:
    from contextlib import ExitStack

    import ftsafe

    stack = ExitStack()
    try:
        stack.enter_context(ftsafe.patched())  # not install(): a test's own uninstall() must not end it
    except ValueError as error:
        raise pytest.UsageError(f"--ftsafe: {error}") from None
    config.add_cleanup(stack.close)
