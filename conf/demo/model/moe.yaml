layers: 2
width: 64
mlp_width: 128 # of each expert
heads: 2
kv_heads: null # as many as heads
vocabulary: 256
experts: 4
experts_per_token: 2
context: 64
packed: false
batch_size: 16
learning_rate: 5.0e-3
