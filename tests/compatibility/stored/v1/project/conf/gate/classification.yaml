checks:
  classification: {limit: 0.99}  # of FP32's accuracy; without labels, agreement with FP32 alone
