layers: 20
width: 2048
mlp_width: 5632
heads: 16
kv_heads: null # as many as heads
vocabulary: 256
experts: 0
experts_per_token: 2
context: 1024
packed: false
batch_size: 8
learning_rate: 2.0e-4
