checks:
  embedding: {limit: 0.999, pooling: mean}  # the mean cosine with FP32's pooled embedding
