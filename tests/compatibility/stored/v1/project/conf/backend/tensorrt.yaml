name: tensorrt
python: null  # the interpreter that has TensorRT, if it is another one
device: 0
plugins: []
options: {}  # knobs set for every route, such as {workspace_mb: 2048, version_compatible: on}
