"""Faster implementations of the ops. Importing a module registers its back ends."""

from te_plugin.kernels import attention, cast, gemm, grouped, norm, pack, softmax

__all__ = ["attention", "cast", "gemm", "grouped", "norm", "pack", "softmax"]
