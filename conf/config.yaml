# Each line picks a file in the folder of that name.
defaults:
  - model: minilm
  - data: sentences
  - profile: sentences
  - precision: auto
  - backend: auto
  - space: quick
  - tune: default
  - gate: default
  - release: default
  - _self_
