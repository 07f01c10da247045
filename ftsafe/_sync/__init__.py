"""The request, and the lock manager."""
