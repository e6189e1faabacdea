"""Lets a test trace a model that calls cuDNN's attention, on a machine that has no cuDNN."""

import contextlib
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn


@contextlib.contextmanager
def cudnn_can_be_traced():
    if jax.default_backend() == "gpu":
        yield
        return
    checks = {"check_cudnn_version": lambda: 91900, "check_compute_capability": lambda _: True}
    with mock.patch.multiple(jax_cudnn, **checks):
        yield
