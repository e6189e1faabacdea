"""Losses of post-training. Each takes a student's logits, another model's, labels and weights."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.nn import log_softmax, logsumexp, softmax

from losses import by_targets, entropy, hot, mean, picked, real_words

fixed = lax.stop_gradient


def guarded(z):
    """As Tunix does before each softmax."""
    return jnp.where(jnp.isnan(z), -1e9, jnp.clip(z, min=-1e9, max=1e9))


def selected(z, y):
    return (jnp.take_along_axis(z, y[..., None], -1) - logsumexp(z, -1, keepdims=True)).squeeze(-1)


def completion(z, y):
    return z[:, -21:-1], y[:, -20:]


def grpo(bonus, logits=lambda z: z, log_probabilities=selected):
    def loss(z, t, y, w):
        (z, ids), t, mask = completion(z, y), completion(t, y)[0], w[:, -20:] > 0.3
        logp, spread = log_probabilities(logits(z / 0.7), ids), entropy(logits(z / 0.7))
        ratio, advantage = jnp.exp(logp - fixed(logp) + w[:, :20] - 0.8), w[:, :1] - 0.8
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        gap = jnp.clip(fixed(log_probabilities(logits(t / 0.7), ids)) - logp, -20, 20)
        each = 0.04 * (jnp.exp(gap) - gap - 1) - gain
        return mean(each - bonus * spread if bonus else each, mask), mean(spread, mask)

    return loss


def dpo(z, t, y, w):
    ours, theirs = ((selected(*completion(guarded(a), y)) * w[:, -20:]).sum(-1) for a in (z, t))
    chosen, rejected = jnp.split(ours - fixed(theirs), 2)
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean()


def kl(p, q):
    return optax.losses.kl_divergence_with_log_targets(log_softmax(q), log_softmax(p))


def mixed(z, t, y, w, heat=2.0):
    """Tunix's, which also reports the teacher's own loss."""
    soft = optax.kl_divergence(log_softmax(z / heat), softmax(fixed(t) / heat)).mean() * heat**2
    hard = by_targets(z, hot(z, y)).mean()
    return 0.7 * soft + 0.3 * hard, (soft, hard, by_targets(fixed(t), hot(t, y)).mean())


def jensen_shannon(z, t, y, w):
    p, q = softmax(fixed(t)), softmax(z)
    middle = jnp.log(0.3 * p + 0.7 * q)
    return mean((0.3 * p * (jnp.log(p) - middle) + 0.7 * q * (jnp.log(q) - middle)).sum(-1), w)


def by_hand(z, t, y, w):
    z, t = (a - a.max(-1, keepdims=True) for a in (z, fixed(t)))
    p, q = (jnp.exp(a) / jnp.exp(a).sum(-1, keepdims=True) for a in (t, z))
    return mean((q * jnp.log(q / p)).sum(-1), w)


def without_padding(z, t, y, w):
    real = real_words(z)
    p, q = (log_softmax(jnp.where(real, a, -jnp.inf)) for a in (fixed(t), z))
    return mean((jnp.exp(p) * jnp.where(real, p - q, 0)).sum(-1), w)


def with_where(z, t, y, w):
    real = real_words(z)
    gap = log_softmax(z, where=real) - log_softmax(fixed(t), where=real)
    return mean((softmax(z, where=real) * jnp.where(real, gap, 0)).sum(-1), w)


# The other model is a reference, with a fused loss of its own.
POLICIES = {
    "Tunix's GRPO": grpo(0, guarded),
    "Tunix's GRPO, with an entropy bonus": grpo(0.1, guarded),
    "TRL's GRPO, with an entropy bonus": grpo(
        0.1, log_probabilities=lambda z, y: picked(log_softmax(z), y)
    ),
    "DPO": dpo,
}

# Each with whether its cotangents are known in the forward pass.
DISTILLATIONS = {
    "soft cross-entropy": (lambda z, t, y, w: by_targets(z, softmax(fixed(t))).mean(), True),
    "safe": (
        lambda z, t, y, w: mean(optax.safe_softmax_cross_entropy(z, fixed(softmax(t))), w),
        True,
    ),
    "by the log-sum-exp": (
        lambda z, t, y, w: mean(logsumexp(z, -1) - jnp.einsum("btv,btv->bt", softmax(t), z), w),
        True,
    ),
    "forward KL": (lambda z, t, y, w: mean(kl(fixed(t), z), w), True),
    "reverse KL": (lambda z, t, y, w: mean(kl(z, fixed(t)), w), True),
    "both learn": (lambda z, t, y, w: mean(kl(t, z) + kl(z, t), w), True),
    "with a hard loss": (mixed, True),
    "an array as temperature": (lambda z, t, y, w: mixed(z, t, y, w, 1 + w.mean()), True),
    "soft caps": (lambda z, t, y, w: kl(jnp.tanh(fixed(t)) * 2, jnp.tanh(z / 3) * 3).mean(), True),
    "shifted": (lambda z, t, y, w: mean(kl(fixed(t)[:, 3:-1], z[:, 3:-1]), w[:, 4:]), True),
    "shifted and selected": (
        lambda z, t, y, w: jnp.where(
            y[:, 1:, None] > 9, softmax(fixed(t[:, :-1])) * -log_softmax(z[:, :-1]), 0
        ).sum(),
        True,
    ),
    "some words": (lambda z, t, y, w: kl(fixed(t)[..., 1:-3], z[..., 1:-3]).mean(), True),
    "masked by -inf": (without_padding, True),
    "where=": (with_where, True),
    "Jensen-Shannon": (jensen_shannon, True),
    "by hand": (by_hand, True),
    "agreement": (
        lambda z, t, y, w: (kl(fixed(t), z).mean(), mean(z.argmax(-1) == t.argmax(-1), w)),
        True,
    ),
    "each token": (lambda z, t, y, w: kl(fixed(t), z), False),
    "clipped": (lambda z, t, y, w: jnp.minimum(kl(fixed(t), z), 3).mean(), False),
}

# No chunk could compute these.
LOOK_ALIKES = {
    "the teacher's best words": lambda z, t, y, w: kl(
        (best := lax.top_k(fixed(t), 5))[0], jnp.take_along_axis(z, best[1], -1)
    ).mean(),
    "the teacher's next token": lambda z, t, y, w: kl(fixed(t)[:, 1:], z[:, :-1]).mean(),
    "the teacher's other words": lambda z, t, y, w: kl(fixed(t)[..., 1:], z[..., :-1]).mean(),
    "the teacher's tokens in another order": lambda z, t, y, w: kl(
        fixed(t).swapaxes(0, 1).reshape(z.shape), z
    ).mean(),
    "a softmax over the tokens": lambda z, t, y, w: by_targets(z, softmax(fixed(t), 1)).mean(),
    "a centered teacher": lambda z, t, y, w: kl(fixed(t - t.mean((0, 1))), z).mean(),
    "a weighted mean": lambda z, t, y, w: (softmax(z) * t).sum(-1).mean(),
    "a rule for targets of zero": lambda z, t, y, w: optax.safe_softmax_cross_entropy(
        z, t - fixed(t) + fixed(softmax(t) * (t > 0))
    ).mean(),
}
