"""Deterministic exploration of thread interleavings.

places      where a thread can be stopped
tracer      sys.monitoring events, delivered as steps
sleepers    whether a thread is running or blocked, as the kernel sees it
execution   one run under one schedule
search      which schedule to try next
tokens      a schedule as a short string
findings    what the caller gets
api         explore(): the budget, shrinking and replay
"""
