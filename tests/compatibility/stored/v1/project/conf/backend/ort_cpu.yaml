name: ort_cpu
options: {}  # knobs set for every route, such as {threads: 4}
