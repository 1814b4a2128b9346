# An output that no check covers gets the default check. To set your own limits:
#   checks:
#     cosine: {limit: 1e-4}
#     boxes: {metric: lInf, output: boxes, limit: 0.5}
checks: {}
