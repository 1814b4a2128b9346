name: auto  # the first of tensorrt, tensorrt_rtx, ort_cuda and ort_cpu that works here
