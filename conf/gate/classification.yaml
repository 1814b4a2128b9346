checks:
  classification: {}  # 99% of FP32's accuracy; without labels, 94% agreement with FP32
min_samples: 30  # the fewest distinct acceptance samples on which an engine below FP16 may ship
