path: null  # your images: class subfolders, or a table with `image` and `label` columns
image:
  fit: stretch
  mean: [0.5]
  std: [0.5]
