# With data=photos profile=few_images
source: transformers
repo: facebook/detr-resnet-50
revision: 1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b
inputs:
  pixel_values: {shape: [batch, 3, 480, 640]}
outputs: [logits, pred_boxes]
