"""AdaMax, AddSign and PowerSign as Optax gradient transformations."""

from optax_sign import ops, schedules
from optax_sign._accumulated import AccumulatedState, accumulated
from optax_sign._guarded import GuardedState, guarded
from optax_sign._layers.step import layerwise_step
from optax_sign._moments import Moments, get_moments, set_moments, sign_agreement
from optax_sign._optimizers import (
    adamax,
    adamaxw,
    addsign,
    powersign,
    scale_by_adamax,
    scale_by_addsign,
    scale_by_powersign,
)
from optax_sign._wrappers import in_float32, round_stochastically
from optax_sign.schedules import (
    cosine_sign_decay,
    linear_cosine_decay_schedule,
    linear_sign_decay,
    noisy_linear_cosine_decay_schedule,
    restart_sign_decay,
)

__version__ = "0.2.0"

__all__ = [
    "AccumulatedState",
    "GuardedState",
    "Moments",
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
