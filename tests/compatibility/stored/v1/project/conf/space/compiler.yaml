# The quick space and all of the compiler's own knobs, which need TensorRT 11.1 or later.
defaults:
  - quick
  - _self_
compiler: ["*"]
