search: auto
budget:
  trials: 16
  seconds: null
