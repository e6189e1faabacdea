defaults:
  - common
  - _self_

data: # Debian's python3.11-doc
  cache: /usr/share/doc/python3.11/html
  name: _sources

train:
  steps: 300
  batch_size: 64
  learning_rate: 1.0e-3
