"""The GEMM of two quantized operands."""
