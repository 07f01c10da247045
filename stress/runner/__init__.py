"""Runs each scenario twice, on the stock libraries and with the shims on, each time in a process of its own."""
