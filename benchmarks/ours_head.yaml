# The contender `ours_head`. `te-plugin run --config` takes this file too.
recipe: DelayedScaling
DelayedScaling: {accumulation: fast}
rules: [{match: embed|lm_head, recipe: DelayedScaling}]
