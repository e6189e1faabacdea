"""Faster implementations of the ops. Importing a module registers its back ends."""

from te_plugin.kernels import cast, gemm, norm, pack

__all__ = ["cast", "gemm", "norm", "pack"]
