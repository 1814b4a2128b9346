metadata: {}  # text of your own for the manifest
