"""Accelerators: the copy gate, graph captures, streams, and out-of-memory explanations."""
