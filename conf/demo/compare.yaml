defaults:
  - config
  - _self_

compare:
  baseline: BF16 # trained with two seeds
  recipes: # [] trains nothing, and draws what out_dir holds
    - Float8CurrentScaling
    - DelayedScaling
    - Float8RowwiseScaling
    - Float8BlockScaling
    - MXFP8BlockScaling
    - NVFP4BlockScaling

data:
  held_out: 0.05

train:
  checkpoint_every: 0
