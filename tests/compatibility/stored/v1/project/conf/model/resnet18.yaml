# With data=imagenet profile=images
source: timm
repo: timm/resnet18.a1_in1k
revision: 491b427b45c94c7fb0e78b5474cc919aff584bbf
