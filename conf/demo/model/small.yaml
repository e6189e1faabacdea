layers: 8
width: 1024
mlp_width: 2816
heads: 16
context: 1024
batch_size: 16
learning_rate: 6.0e-4
