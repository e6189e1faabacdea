"""Traces the gradient of Levanter's Llama 3 8B from shapes, as its trainer takes it.

With the argument `logits`, the loss is Levanter's other one, which takes the logits whole.
"""

import sys

import equinox as eqx
import haliax as hax
import jax
import jmp
from levanter.layers.attention import AttentionBackend
from levanter.models.llama import LlamaConfig
from levanter.models.lm_model import LmExample
from levanter.models.loss import next_token_loss

config = LlamaConfig(
    max_seq_len=4096, intermediate_dim=14336, num_kv_heads=8, attn_backend=AttentionBackend.VANILLA
)


def loss(model, example):
    model = jmp.get_policy("p=f32,c=bfloat16").cast_to_compute(model)
    if sys.argv[1:] == ["logits"]:
        logits = model(example.tokens, example.attn_mask).astype("float32")
        tokens, weight = example.tokens, example.loss_weight
        return next_token_loss("position", model.Vocab, logits, tokens, weight).scalar()
    return model.compute_next_token_loss(example).scalar()


def step():
    model = config.build(hax.Axis("vocab", 128256), key=jax.random.key(0))
    tokens = hax.zeros({"batch": 2, "position": 4096}, "int32")
    example = hax.vmap(lambda row: LmExample.causal(row, eos_id=1), "batch")(tokens)
    return eqx.filter_grad(loss)(model, example)


with jax.set_mesh(jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))):
    jax.eval_shape(step)
