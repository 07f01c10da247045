"""The opt-in context managers, and the torch machinery that they share with the shims."""
