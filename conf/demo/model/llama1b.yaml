# The sizes of Llama 3.2 1B.
layers: 16
width: 2048
mlp_width: 8192
heads: 32
kv_heads: 8
vocabulary: 128256
experts: 0
experts_per_token: 2
context: 4096
packed: true
batch_size: 4
learning_rate: 2.0e-4
