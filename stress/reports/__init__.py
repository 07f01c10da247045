"""A finished run as a table, JSON, JUnit XML or one HTML page."""
