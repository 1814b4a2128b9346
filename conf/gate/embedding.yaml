checks:
  embedding: {limit: 0.99, pooling: mean}  # the mean cosine with FP32's pooled embedding
min_samples: 30  # the fewest distinct acceptance samples on which an engine below FP16 may ship
