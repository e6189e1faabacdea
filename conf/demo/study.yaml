# A comparison that can see a small gap: te-plugin compare --config-name study
defaults:
  - compare
  - _self_

compare:
  baseline: none
  seeds: 8
  recipes:
    - BF16 # the control: our kernels with no FP8
    - auto
    - label: delayed
      recipe: DelayedScaling
      DelayedScaling: {accumulation: fast}
      rules: [{match: embed, recipe: DelayedScaling}]
    - Float8BlockScaling

data:
  packed: true
  repeat: false

train:
  schedule: wsd
