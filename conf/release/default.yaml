interface: plain  # plain: any program can run the engine. loader: it may take other inputs
metadata: {}  # text of your own for the manifest
signing_key_env: null  # the name of an environment variable with the private key, or its path
public_key: null  # the KEY.pub that it must match
