"""Losses as people write them, each a function of logits, labels and weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import common_utils
from jax import lax

by_index, by_targets = optax.softmax_cross_entropy_with_integer_labels, optax.softmax_cross_entropy


def mean(each, weights):
    return (each * weights).sum() / weights.sum()


def hot(z, y):
    return jax.nn.one_hot(y, z.shape[-1])


def picked(z, y):
    return jnp.take_along_axis(z, y[..., None], -1)[..., 0]


def by_rows(z, y, w):
    logp = jax.nn.log_softmax(z.reshape(-1, z.shape[-1]))
    return -logp[jnp.arange(y.size), y.ravel()].mean()


def by_three_indices(z, y, w):
    rows, places = np.arange(y.shape[0])[:, None], jnp.arange(y.shape[1])
    return mean(jax.nn.logsumexp(z, -1) - z[rows, places, y], w)


def maximum_added_back(z, y, w):
    peak = z.max(-1, keepdims=True)
    return mean(jnp.log(jnp.exp(z - peak).sum(-1)) + peak[..., 0] - picked(z, y), w)


def maximum_taken_out(z, y, w):
    z -= z.max(-1, keepdims=True)
    return mean(jnp.log(jnp.exp(z).sum(-1)) - picked(z, y), w)


def smoothed_by_hand(z, y, w):
    logp = jax.nn.log_softmax(z)
    return mean(-0.9 * picked(logp, y) - 0.1 * logp.mean(-1), w)


def with_z_loss(z, y, w):
    return mean(by_index(z, y), w) + 0.01 * jnp.square(jax.nn.logsumexp(z, -1)).mean()


def with_metrics(z, y, w):
    each = by_index(z, y)
    return mean(each, w), {"each": each, "accuracy": mean(z.argmax(-1) == y, w)}


def preference(z, y, w):
    logp = (picked(jax.nn.log_softmax(z[:, :-1]), y[:, 1:]) * w[:, 1:]).sum(-1)
    return -jax.nn.log_sigmoid(0.01 * (logp[0] - logp[1:])).mean()


def focal(z, y, w):
    each = by_index(z, y)
    return mean(each * lax.stop_gradient(1 - jnp.exp(-each)), w)


def sequence_first(z, y, w):
    logp = jax.nn.log_softmax(z.transpose(1, 2, 0), 1)
    return -jnp.take_along_axis(logp, y.T[:, None], 1).mean()


def exp_twice(z, y, w):
    top = lax.stop_gradient(z.max(-1, keepdims=True))
    probabilities = jnp.exp(z - top) / jnp.exp(z - top).sum(-1, keepdims=True)
    return -mean(jnp.log(picked(probabilities, y)), w)


def real_words(z):
    return jnp.arange(z.shape[-1]) < z.shape[-1] - 3


def masked(fill):
    return lambda z, y, w: mean(by_index(jnp.where(real_words(z), z, fill), y // 2), w)


def smoothed(z, y):
    return by_targets(z, optax.smooth_labels(hot(z, y), 0.1))


def entropy(z):
    logp = jax.nn.log_softmax(z)
    return -(jnp.exp(logp) * logp).sum(-1)


def logging(statistic, logits=lambda z, w: z):
    def loss(z, y, w):
        logged = lax.stop_gradient(mean(statistic(z, y), w))
        return mean(by_index(logits(z, w), y), w), logged

    return loss


def with_own_rule(fault=lambda softmax, targets, z_loss, log_z: None):
    """On one-hot targets, with a z-loss that is also returned and whose cotangent is ignored."""

    @jax.custom_vjp
    def loss(z, targets, z_loss):
        log_z = jax.nn.logsumexp(z, -1, keepdims=True)
        extra = z_loss * lax.square(log_z[..., 0])
        return extra - (targets * (z - log_z)).sum(-1), extra

    def forward(z, targets, z_loss):
        shifted = z - (peak := z.max(-1, keepdims=True))
        total = (exponentials := jnp.exp(shifted)).sum(-1, keepdims=True)
        logp, log_z = shifted - jnp.log(total), (jnp.log(total) + peak)[..., 0]
        extra = z_loss * lax.square(log_z)
        saved = targets, z_loss, exponentials, total, logp, log_z
        return (extra - (targets * logp).sum(-1), extra), saved

    def backward(saved, cts):
        (targets, z_loss, exponentials, total, logp, log_z), g = saved, cts[0][..., None]
        slope = fault(exponentials / total, targets, z_loss, log_z[..., None])
        if slope is None:
            slope = (1 + 2 * z_loss * log_z)[..., None] * exponentials / total - targets
        return g * slope, -g * logp, jnp.array(0.0)

    loss.defvjp(forward, backward)

    def total(z, y, w):
        each, extra = loss(z, hot(z, y), 0.01)
        return mean(each, w), extra.mean()

    return total


# Each with whether its cotangents are known in the forward pass.
FUSED = {
    "integer labels": (lambda z, y, w: mean(by_index(z, y), w), True),
    "one-hot": (lambda z, y, w: by_targets(z, hot(z, y)).mean(), True),
    "safe": (lambda z, y, w: mean(optax.safe_softmax_cross_entropy(z, hot(z, y)), w), True),
    "flax's one-hot": (
        lambda z, y, w: by_targets(z, common_utils.onehot(y, z.shape[-1], 0.9, 0.001)).mean(),
        True,
    ),
    "smoothed": (lambda z, y, w: by_targets(z, optax.smooth_labels(hot(z, y), 0.1)).mean(), True),
    "smoothed by hand": (smoothed_by_hand, True),
    "gather": (lambda z, y, w: -mean(picked(jax.nn.log_softmax(z), y), w), True),
    "rows": (by_rows, True),
    "three indices": (by_three_indices, True),
    "mapped": (
        lambda z, y, w: jax.vmap(jax.vmap(lambda a, b: -jax.nn.log_softmax(a)[b]))(z, y).mean(),
        True,
    ),
    "one sum": (lambda z, y, w: -(hot(z, y) * w[..., None] * jax.nn.log_softmax(z)).mean(), True),
    "einsum": (lambda z, y, w: -jnp.einsum("btv,btv->", hot(z, y), jax.nn.log_softmax(z)), True),
    "selected": (
        lambda z, y, w: -mean(jnp.where(hot(z, y) != 0, jax.nn.log_softmax(z), 0).sum(-1), w),
        True,
    ),
    "maximum added back": (maximum_added_back, True),
    "maximum taken out": (maximum_taken_out, True),
    "shifted": (lambda z, y, w: mean(by_index(z[:, :-1], y[:, 1:]), w[:, 1:]), True),
    "shifted late": (
        lambda z, y, w: -picked(jax.nn.log_softmax(z)[1:, 3:-1], y[1:, 4:]).mean(),
        True,
    ),
    "sequence first": (sequence_first, True),
    "ignored": (
        lambda z, y, w: jnp.where(y > 9, by_index(z, jnp.where(y > 9, y, -1000)), 0).mean(),
        True,
    ),
    "soft cap": (lambda z, y, w: by_index(jnp.tanh(z / 3) * 3, y).mean(), True),
    "temperature": (lambda z, y, w: by_index(z / 0.7, y).mean(), True),
    "z-loss": (with_z_loss, True),
    "metrics": (with_metrics, True),
    "own rule": (with_own_rule(), True),
    "some words": (lambda z, y, w: smoothed(z[..., :-3], y // 2).mean(), True),
    "later words, shifted": (lambda z, y, w: by_index(z[:, :-1, 2:], y[:, 1:] // 2).mean(), True),
    "capped, then sliced": (lambda z, y, w: by_index(jnp.tanh(z)[..., :-3], y // 2).mean(), True),
    "masked": (masked(-1e9), True),
    "masked by -inf": (masked(-jnp.inf), True),
    "masked by zero": (masked(0), True),
    "masked by assignment": (
        lambda z, y, w: by_index(z.at[..., -3:].set(-1e9).at[..., 1].add(-2), y // 2).mean(),
        True,
    ),
    "masked, then sliced": (
        lambda z, y, w: smoothed(jnp.where(real_words(z), z, -w.mean())[..., 1:-1], y // 2).mean(),
        True,
    ),
    "an array as temperature": (lambda z, y, w: mean(by_index(z / w.mean(), y), w), True),
    "a temperature for each token": (lambda z, y, w: by_index(z * w[..., None], y).mean(), True),
    "own rule, with a temperature": (lambda z, y, w: with_own_rule()(z / w.mean(), y, w), True),
    "clamped": (lambda z, y, w: by_index(jnp.clip(z, -1, 1), y).mean(), True),
    "logged entropy": (logging(lambda z, y: entropy(z)), True),
    "logged entropy, by the mean logit": (
        logging(lambda z, y: jax.nn.logsumexp(z, -1) - (jax.nn.softmax(z) * z).sum(-1)),
        True,
    ),
    "logged before the temperature": (
        logging(
            lambda z, y: entropy(z) + z.max(-1) + (z.argmax(-1) == y), lambda z, w: z / w.max()
        ),
        True,
    ),
    "logged maximum": (lambda z, y, w: (by_index(z, y).mean(), lax.stop_gradient(z.max())), True),
    "entropy": (lambda z, y, w: mean(by_index(z, y) - entropy(z), w), True),
    "entropy, at another temperature": (
        lambda z, y, w: mean(entropy(z * w.mean()) + by_index(jnp.tanh(z), y), w),
        True,
    ),
    "an entropy that may get a gradient": (
        lambda z, y, w: (by_index(z, y).mean(), entropy(z).mean()),
        True,
    ),
    "soft targets": (
        lambda z, y, w: by_targets(z, jnp.sin(w[..., None] * jnp.arange(z.shape[-1])) + 1).mean(),
        True,
    ),
    "a weight for each class": (
        lambda z, y, w: by_targets(z, hot(z, y) * (w.mean() + jnp.arange(z.shape[-1]))).mean(),
        False,
    ),
    "picked before the cap": (
        lambda z, y, w: (jax.nn.logsumexp(jnp.tanh(z), -1) - picked(z, y)).mean(),
        True,
    ),
    "picked before the mask": (
        lambda z, y, w: (
            jax.nn.logsumexp(jnp.where(real_words(z), z, 0), -1) - picked(z, y)
        ).mean(),
        True,
    ),
    "deviation from the mean and the label": (
        lambda z, y, w: (
            by_index(z, y) + jnp.square(z - (z.mean(-1) + picked(z, y))[..., None]).mean(-1)
        ).mean(),
        True,
    ),
    "maximum in the loss": (lambda z, y, w: (by_index(z, y) + 0.1 * z.max(-1) ** 2).mean(), False),
    "exp twice": (exp_twice, False),
    "where= of log_softmax": (
        lambda z, y, w: -mean(picked(jax.nn.log_softmax(z, where=real_words(z)), y // 2), w),
        False,
    ),
    "each token": (lambda z, y, w: by_index(z, y), False),
    "preference": (preference, False),
    "focal": (focal, False),
}

# Each with a part of its reason.
LEFT = {
    "targets that are shifted": (
        lambda z, y, w: by_targets(z[:, :-1], jnp.cumsum(hot(z, y), 1)[:, 1:]).mean(),
        "not known to be one-hot",
    ),
    "two labels": (
        lambda z, y, w: (by_index(z, y) + picked(z, y // 2)).mean(),
        "its logits also go into gather",
    ),
    "a logged rank": (
        logging(lambda z, y: jnp.where(z > picked(z, y)[..., None], 1.0, 0.0).sum(-1)),
        "a comparison with each other",
    ),
    "a temperature after the shift": (
        lambda z, y, w: by_index(z[:, :-1] * w[:, 1:, None], y[:, 1:]).mean(),
        "a slice of the tokens",
    ),
    "an argmax over the padding": (
        lambda z, y, w: ((z.argmax(-1) == y) + by_index(z[..., :-3], y // 2)).mean(),
        "its logits also go into argmax",
    ),
    "a rule without the z-loss": (with_own_rule(lambda p, t, *_: p - t), "could not be shown"),
    "a rule that is doubled": (
        with_own_rule(lambda p, t, z, log_z: 2 * ((1 + 2 * z * log_z) * p - t)),
        "could not be shown",
    ),
    "a rule that clips": (
        with_own_rule(lambda p, t, z, log_z: jnp.clip((1 + 2 * z * log_z) * p - t, -0.5, 0.5)),
        "could not be shown",
    ),
}

# These are no cross-entropy.
LOOK_ALIKES = {
    "softmax over tokens": lambda z, y, w: picked(jax.nn.log_softmax(z, 1), y).mean(),
    "other rows": lambda z, y, w: jax.nn.log_softmax(z[0])[jnp.arange(len(y[0]))[::-1], y[0]].sum(),
    "a shifted one-hot": lambda z, y, w: (
        jax.nn.log_softmax(z) * (y[..., None] == jnp.arange(z.shape[-1]) // 2)
    ).mean(),
    "every other word": lambda z, y, w: by_index(z[..., ::2], y // 2).mean(),
    "sliced after the softmax": lambda z, y, w: picked(
        jax.nn.log_softmax(z)[..., 1:], y // 2
    ).mean(),
    "masked by noise": lambda z, y, w: by_index(
        jnp.where(jnp.sin(w[..., None] * jnp.arange(z.shape[-1])) > 0, z, -9), y
    ).mean(),
    "a temperature from the logits": lambda z, y, w: by_index(
        z / z.std(-1, keepdims=True), y
    ).mean(),
    "negated": lambda z, y, w: by_index(-z, y).mean(),
}
