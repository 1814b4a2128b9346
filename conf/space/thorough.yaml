# Every knob that can change speed. Give it a budget of 50 trials or more.
defaults:
  - quick
  - _self_
base: thorough
