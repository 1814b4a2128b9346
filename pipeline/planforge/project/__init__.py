"""A project on disk: creating it, and fingerprinting what its stages depend on."""
