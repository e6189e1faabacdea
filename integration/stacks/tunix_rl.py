"""Tunix's trainers of preferences on a small Qwen 3. The argument is `dpo` or `grpo`."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tunix.models.qwen3 import model as qwen
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout
from tunix.sft.dpo import dpo_trainer
from tunix.tests.test_common import MockVocab

WORDS = ["<pad>", "<s>", "</s>", *map(str, range(3, 128))]
sizes = {"embed_dim": 128, "hidden_dim": 256, "num_heads": 2, "num_kv_heads": 1, "num_layers": 2}
config = dataclasses.replace(qwen.ModelConfig.qwen3_8b(), vocab_size=len(WORDS), **sizes)
mesh = jax.make_mesh((1, 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)


def models():
    return [qwen.Qwen3(config, rngs=nnx.Rngs(0)) for _ in range(2)]


def dpo():
    settings = dpo_trainer.DPOTrainingConfig(eval_every_n_steps=100, max_steps=3)
    trainer = dpo_trainer.DPOTrainer(*models(), optax.adam(1e-3), settings)
    ids, mask = np.random.default_rng(0).integers(3, 128, (3, 2, 16)), jnp.ones((2, 16), bool)
    trainer.train([dpo_trainer.TrainingInput(ids[0], mask, ids[1], mask, ids[2], mask)] * 3)
    return trainer, ["loss"]


def grpo():
    actor, reference = models()
    cluster = rl_cluster.RLCluster(
        actor=actor,
        reference=reference,
        tokenizer=MockVocab({word: i for i, word in enumerate(WORDS)}),
        cluster_config=rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
            training_config=rl_cluster.RLTrainingConfig(
                actor_optimizer=optax.adam(1e-3), eval_every_n_steps=100, max_steps=4
            ),
            rollout_config=base_rollout.RolloutConfig(
                max_tokens_to_generate=16,
                max_prompt_length=16,
                kv_cache_size=32,
                return_logprobs=True,
            ),
        ),
    )

    def reward(completions, **_):
        return [text.count("1") for text in completions]

    settings = grpo_learner.GRPOConfig(num_generations=4, num_iterations=2)
    grpo_learner.GRPOLearner(cluster, settings, reward).train(
        [{"prompts": np.array(["5 6 7", "8 9"])}] * 2
    )
    return cluster.actor_trainer, ["kl", "pg_clipfrac"]


with jax.set_mesh(mesh):
    trainer, names = {"dpo": dpo, "grpo": grpo}[sys.argv[1]]()
    for name in names:
        print(
            name, *trainer.metrics_logger.get_metric_history(trainer.metrics_prefix, name, "train")
        )
