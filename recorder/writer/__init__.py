"""Puts rows into a rank's journal, on a thread of its own."""
