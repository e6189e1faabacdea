defaults:
  - te: default
  - _self_
  - override hydra/job_logging: disabled

train:
  seed: 0

mesh: { dp: 1, fsdp: 1, tp: 1 }
distributed: { coordinator: null, processes: null, process_id: null }

hydra:
  run: { dir: . }
  output_subdir: null
