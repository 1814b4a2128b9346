name: fp16
