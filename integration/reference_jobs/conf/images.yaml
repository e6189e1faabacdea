defaults:
  - common
  - _self_

data: # Debian's dataset-fashion-mnist
  cache: /usr/share/datasets
  name: fashion-mnist

train:
  steps: 1500
  batch_size: 128
  learning_rate: 3.0e-3
