# With data=imagenet profile=images
source: transformers
repo: microsoft/resnet-50
revision: 34c2154c194f829b11125337b98c8f5f9965ff19
