layers: 2
width: 64
mlp_width: 192
heads: 2
context: 64
batch_size: 16
learning_rate: 5.0e-3
