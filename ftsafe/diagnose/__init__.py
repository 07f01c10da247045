"""Finding out what is wrong: the doctor, the audit, the race detector, and the view of a running program."""
