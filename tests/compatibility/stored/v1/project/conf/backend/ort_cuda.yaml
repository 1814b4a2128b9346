name: ort_cuda
device: 0
options: {}  # knobs set for every route, such as {memory_limit_mb: 4096}
