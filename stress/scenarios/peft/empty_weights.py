"""peft's init_empty_weights, used to load adapters, gives other threads meta parameters."""

from peft.utils import integrations

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._loading import builds_on_meta
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    def is_exempt() -> bool:
        with integrations.init_empty_weights():
            return not builds_on_meta()

    with trial.beside(integrations._skip_init_on_device, lambda: trial.expect(is_exempt(), "the exemption was lost")):
        trial.expect(not is_exempt(), "a bystander's empty weights were really allocated")
    check_switch(trial, integrations.init_empty_weights, builds_on_meta, "meta parameters")
