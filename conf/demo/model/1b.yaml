layers: 20
width: 2048
mlp_width: 5632
heads: 16
context: 1024
batch_size: 8
learning_rate: 2.0e-4
