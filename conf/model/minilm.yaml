repo: Xenova/all-MiniLM-L6-v2
revision: 751bff37182d3f1213fa05d7196b954e230abad9
path: onnx/model.onnx
embedding: {pooling: [mean], normalize: true}  # so the default gate is `embedding`
