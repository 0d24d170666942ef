"""AdaMax, AddSign and PowerSign as Optax gradient transformations."""

import sys

from optax_sign import ops, schedules
from optax_sign._public.accumulated import AccumulatedState, accumulated
from optax_sign._public.guarded import GuardedState, guarded
from optax_sign._public.layerwise import layerwise_step
from optax_sign._public.moments import Moments, get_moments, set_moments, sign_agreement
from optax_sign._public.optimizers import (
    adamax,
    adamaxw,
    addsign,
    powersign,
    scale_by_adamax,
    scale_by_addsign,
    scale_by_powersign,
)
from optax_sign._public.types import LayerwiseStep, Transformation
from optax_sign._public.wrappers import InFloat32State, in_float32, round_stochastically
from optax_sign._trees.lift import Rounding, StateFormat
from optax_sign.schedules import (
    cosine_sign_decay,
    linear_cosine_decay_schedule,
    linear_sign_decay,
    noisy_linear_cosine_decay_schedule,
    restart_sign_decay,
)

__version__ = "0.3.0"

# A pickled state names its class's module. These are the names in 0.1.0 and 0.2.0.
sys.modules |= {
    f"{__name__}.{old}": sys.modules[f"{__name__}.{new}"]
    for old, new in {
        "_formats": "_trees.states",
        "_storage": "_trees.states",
        "_weights": "_public.wrappers",
        "_wrappers": "_public.wrappers",
        "_moments": "_public.moments",
    }.items()
}

__all__ = [
    "AccumulatedState",
    "GuardedState",
    "InFloat32State",
    "LayerwiseStep",
    "Moments",
    "Rounding",
    "StateFormat",
    "Transformation",
    "accumulated",
    "adamax",
    "adamaxw",
    "addsign",
    "cosine_sign_decay",
    "get_moments",
    "guarded",
    "in_float32",
    "layerwise_step",
    "linear_cosine_decay_schedule",
    "linear_sign_decay",
    "noisy_linear_cosine_decay_schedule",
    "ops",
    "powersign",
    "restart_sign_decay",
    "round_stochastically",
    "scale_by_adamax",
    "scale_by_addsign",
    "scale_by_powersign",
    "schedules",
    "set_moments",
    "sign_agreement",
]
