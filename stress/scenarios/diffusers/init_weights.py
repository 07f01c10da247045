"""Loading a diffusers model leaves other threads' layers uninitialised."""

from diffusers.models.modeling_utils import no_init_weights

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._loading import skips_initialisation
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    check_switch(trial, no_init_weights, skips_initialisation, "no initialisation")
