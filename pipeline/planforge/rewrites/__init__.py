"""Graph changes that a search may switch on. Each is one module."""
