"""The runtimes behind one protocol, and the worker process that hosts them."""
