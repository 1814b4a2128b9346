# Only compiler knobs, as trtexec takes them. Set one of the two.
expression: null  # such as "-conv_use_long_w=[on|off] -kgen:tiling=[0|1|2]"
route_file: null
knobs:
  cuda_graph: on  # as trtexec times its routes
