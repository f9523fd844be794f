# For `dagster dev` at this repository's root. `evals serve` writes its own.
telemetry:
  enabled: false

sensors:
  use_threads: true
  num_workers: 6
