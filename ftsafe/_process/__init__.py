"""State of the whole process: fork and garbage collection."""
