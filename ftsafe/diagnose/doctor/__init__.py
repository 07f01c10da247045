"""What this interpreter and its libraries mean for threads. The libraries are imported in subprocesses only."""
