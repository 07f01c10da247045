"""A view of ftsafe in a running program: its figures, a Prometheus collector, and the wait-for graph on a signal."""
