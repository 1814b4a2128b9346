# With data=imagenet_vit profile=images
source: transformers
repo: google/vit-base-patch16-224
revision: 3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3
