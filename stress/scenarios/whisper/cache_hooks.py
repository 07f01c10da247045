"""A decode's cache gets the keys of a request that is detecting its language. A stand-in plays openai-whisper."""

from ftsafe.stress import Trial
from ftsafe.stress.scenarios.whisper._import import import_stand_in

SHIMS = ["whisper.cache_hooks", "torch.settings", "torch.hooks_in_forward"]


def scenario(trial: Trial) -> None:
    model, cache = import_stand_in(trial.folder).Whisper(), list[str]()
    with trial.beside(lambda: model.install_kv_cache_hooks(cache), lambda: model.key("own")):
        model.key("another's")
    trial.expect_equal(cache, ["own"], "the cache has another request's keys, or lacks its own")
