"""The process that hosts a backend: here, over ssh, or on Ray."""
