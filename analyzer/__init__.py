"""Reads runs and explains them. Never imports torch."""
