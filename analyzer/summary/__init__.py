"""Puts the figures, the findings and the notes of a run together into its summary."""
