"""One table of what users put around an optimizer."""

import jax
import optax
from optax import chain, contrib

import optax_sign


def plain(tx):
    """`tx`, as a transformation that passes on no extra argument."""
    return optax.GradientTransformation(tx.init, lambda g, s, p: tx.update(g, s, p))


def jitted(tx):
    return optax.GradientTransformationExtraArgs(tx.init, jax.jit(tx.update))


def in_groups(tx, other):
    """`other` gets the parameter "b"."""
    return optax.partition({0: tx, 1: other}, lambda p: {k: int(k == "b") for k in p})


def wrapped(name, make, rate):
    """`make(r)`, wrapped so that a gradient of 1 moves it about as `make(rate)`."""
    tx, clip = make(rate), optax.clip(9.0)
    plateau = contrib.reduce_on_plateau(0.25, 1, min_scale=0.25)
    schedule = optax.constant_schedule(rate)
    patient = contrib.reduce_on_plateau(patience=99)
    return {
        "bare": tx,
        # Links before it.
        "chain": chain(clip, tx),
        "named_chain": optax.named_chain(("clip", clip), ("tx", tx)),
        "noise": chain(optax.add_noise(0.1, 0.5, key=0), tx),
        # Links after it.
        "halved": chain(make(2 * rate), optax.scale(0.5)),
        "scaled": chain(make(rate / 0.6), optax.scale(0.6)),
        "tenfold": chain(make(rate / 10), optax.scale(10)),
        "plateau": chain(make(4 * rate), plateau),
        "rounded": chain(tx, patient, optax_sign.round_stochastically()),
        "ema": chain(tx, optax.ema(0.9)),
        "between": chain(optax.scale(3.0), tx, optax.ema(0.9)),
        "clip": chain(make(3 * rate), optax.clip(rate)),
        "trace": chain(make(rate / 10), optax.trace(0.9)),
        "decay": chain(make(rate / 2), optax.add_decayed_weights(-rate / 3)),
        # Groups.
        "masked": optax.masked(tx, lambda p: {k: k != "b" for k in p}),
        "partition": in_groups(tx, optax.adamw(rate)),
        "frozen": in_groups(tx, optax.set_to_zero()),
        # Wrappers proper.
        "inject": optax.inject_hyperparams(make, hyperparam_dtype="f")(schedule),
        "schedule_free": contrib.schedule_free(make(rate, b1=0), rate),
        "flatten": optax.flatten(tx),
        "lookahead": optax.lookahead(make(2 * rate), 2, 0.5),
        "apply_if_finite": optax.apply_if_finite(tx, 3),
        "MultiSteps": optax.MultiSteps(make(2 * rate), 2),
        "guarded": optax_sign.guarded(tx, 0.5),
        # A user's own.
        "jitted": jitted(tx),
        "plain": plain(tx),
        "strict": optax.GradientTransformationExtraArgs(*plain(tx)),
    }[name]


def params_for(name, params):
    return optax.LookaheadParams(params, params) if name == "lookahead" else params


def extra_args_for(name):
    return {"value": 1.0} if name in ("plateau", "rounded") else {}
