interface: plain  # loader lets the engine skip padding, but then only planforge.load can run it
metadata: {}  # text of your own for the manifest
signing_key_env: null  # the name of an environment variable with the private key, or its path
public_key: null  # the KEY.pub that it must match
