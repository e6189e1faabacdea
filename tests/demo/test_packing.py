"""Packed rows: their document ids, and a model and loss that keep the documents apart."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import te_plugin as te
from te_plugin.demo.corpus import Corpus
from te_plugin.demo.job import Job
from te_plugin.demo.layout import Layout
from te_plugin.demo.loss import Packed, next_token_loss
from te_plugin.demo.model import Decoder, positions_in

import toy

MODEL = Decoder(1, 16, 16, 2, kv_heads=1, vocabulary=300)
TOKENS = np.random.default_rng(0).integers(0, 300, (1, 12))
DOCUMENTS = np.repeat([[0, 1, 2]], [6, 1, 5], axis=1)


@pytest.fixture(scope="module")
def params():
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), TOKENS)["params"]
    return jax.tree.map(lambda p: random.normal(0, 0.7, p.shape).astype(p.dtype), shapes)


def test_rows_number_the_files_that_they_cross(tmp_path):
    for name, content in {"a": b"aaa", "b": b"", "c": b"\0", "d": b"d", "e": b"eeee"}.items():
        (tmp_path / name).write_bytes(content)
    cfg = toy.config(f"data.path={tmp_path}", "data.packed=true", "model.context=5")
    tokens, documents = Corpus(Job(cfg)).batch(np.array([1, 4]), Layout())
    assert [bytes(row) for row in tokens.tolist()] == [b"aa\nd\ne", b"d\neeee"]
    assert documents.tolist() == [[0, 0, 0, 1, 1, 2], [0, 0, 1, 1, 1, 1]]


def test_positions_restart_in_each_document():
    documents = jnp.array([[0, 0, 1, 3, 3, 3], [5, 5, 5, 5, 5, 5]])
    assert positions_in(documents).tolist() == [[0, 1, 0, 0, 1, 2], [0, 1, 2, 3, 4, 5]]


def test_a_packed_row_has_the_loss_of_its_documents_alone(params):
    loss = jax.jit(functools.partial(next_token_loss, MODEL, params))
    alone = float(5 * loss(TOKENS[:, :6]) + 4 * loss(TOKENS[:, 7:])) / 9
    assert loss(Packed(TOKENS, DOCUMENTS)) == pytest.approx(alone, rel=1e-4)
    assert loss(TOKENS) != pytest.approx(alone, rel=1e-3)
    assert loss(Packed(TOKENS, np.arange(12)[None])) == 0


def test_both_ways_to_swap_give_the_same_scale_state():
    def scales(*overrides):
        job = Job(toy.config("te.recipe=DelayedScaling", *overrides))
        loss = job.swapped_loss(job.stock_model, job.cfg.te)
        params = jax.eval_shape(lambda: job.init(job.stock_model))
        return te.init_scales(jax.grad(loss), params, job.batch_shape)

    plain = scales()
    assert "layer_0/down" in plain["default"]
    assert jax.tree.structure(scales("data.packed=true")) == jax.tree.structure(plain)


def test_the_baseline_gives_cudnn_the_mask(monkeypatch):
    """JAX asks for cuDNN's version while it traces, so that much of a GPU is pretended."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91900)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    job = Job(toy.config("data.packed=true", "model.kv_heads=1", "te.recipe=none"))
    stock = job.stock_model.clone(attention="cudnn")
    params = jax.eval_shape(lambda: job.init(stock))
    step = jax.grad(job.swapped_loss(stock, job.cfg.te))
    program = jax.make_jaxpr(step)(params, job.batch_shape)
    calls = [eqn for eqn in program.eqns if eqn.primitive.name.startswith("dot_product_attention")]
    assert [call.invars[3].aval.shape for call in calls] == [(8, 1, 16, 16)] * 2
