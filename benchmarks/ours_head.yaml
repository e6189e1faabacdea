# The contender `ours_head` of whole_steps.py, for `te-plugin run --config`.
recipe: DelayedScaling
DelayedScaling: {accumulation: fast}
rules: [{match: embed|lm_head, recipe: DelayedScaling}]
