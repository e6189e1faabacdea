defaults:
  - model: tiny
  - te: default
  - _self_

data:
  path: null # a text file, a folder or a list of them; by default Python's standard library

train:
  steps: 200
  batch_size: ${model.batch_size}
  learning_rate: ${model.learning_rate}
  warmup_share: 0.1
  seed: 0

bench:
  recipes: [auto, Float8CurrentScaling, DelayedScaling]

out_dir: runs/${now:%Y-%m-%d_%H-%M-%S}

hydra:
  run:
    dir: ${out_dir}
  sweep:
    dir: ${out_dir}
    subdir: ${hydra.job.num}
  job:
    name: te-plugin
    chdir: false
