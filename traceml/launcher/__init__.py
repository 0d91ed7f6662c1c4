"""Starts a job with the recorder in it, waits for it, and reports on it."""
