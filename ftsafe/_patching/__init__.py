"""Applying and undoing shims: the registry, the import hook, and redirection of functions."""
