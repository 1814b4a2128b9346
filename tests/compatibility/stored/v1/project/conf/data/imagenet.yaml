path: null  # your images: class subfolders, or a table with `image` and `label` columns
image:
  resize: 256
  interpolation: bicubic
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
