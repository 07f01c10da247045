"""Loads of custom code take turns."""

from ftsafe.shims._remote_code import apply

__all__ = ["apply"]
