"""`transformer_engine.jax.cpp_extensions`."""

from te_plugin.compat.lacking import lacking
from te_plugin.flax.version_1 import is_softmax_kernel_available

__all__ = ["is_softmax_kernel_available"]

__getattr__ = lacking(__name__, "The kernels are the functions of te_plugin.ops.")
