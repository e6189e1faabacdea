layers: 8
width: 1024
mlp_width: 2816
heads: 16
kv_heads: null # as many as heads
vocabulary: 256
experts: 0
experts_per_token: 2
context: 1024
packed: false
batch_size: 16
learning_rate: 6.0e-4
