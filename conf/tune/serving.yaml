# The most samples a second. Batch size and streams are searched too.
search: auto
budget:
  trials: 16
  seconds: null
objective:
  metric: samples_per_second
  inputs: device  # or host, to time uploads and downloads too
limits:
  p99_ms: null  # 99% of the calls must return within this
