# takes   x float32[N, 4, 16]
# returns y float32[N, 16]
path: "model.onnx"
