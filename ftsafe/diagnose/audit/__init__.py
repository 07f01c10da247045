"""Reads source, without running it, for the patterns behind most races in these libraries and their users."""
