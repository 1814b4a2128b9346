name: tensorrt_rtx
device: 0
options: {}  # knobs set for every route, such as {compute_capability: 89}
