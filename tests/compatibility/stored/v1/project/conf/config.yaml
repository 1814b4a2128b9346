# Each line picks a file in the folder of that name.
defaults:
  - model: own
  - data: own
  - profile: own
  - precision: fp16
  - backend: ort_cpu
  - space: quick
  - tune: default
  - gate: default
  - release: default
  - _self_
