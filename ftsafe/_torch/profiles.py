"""Facts about a profile that torch has no public way to ask for."""

from typing import Any

import torch


def covers_all_threads(profile: Any) -> bool:
    """Say whether it has `profile_all_threads`, with which its session belongs to no thread."""
    kind = torch._C._profiler._ExperimentalConfig
    configs = profile.experimental_config, kind(), kind(profile_all_threads=True)
    return any(own == on != off for own, off, on in zip(*(config.__getstate__() for config in configs), strict=True))


def step_changes_session(profile: Any) -> bool:
    return bool(profile.action_map.get((profile.current_action, profile.schedule(profile.step_num + 1))))
