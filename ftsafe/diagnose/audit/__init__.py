"""Reads source, without running it, for the three patterns behind most races in these libraries."""
