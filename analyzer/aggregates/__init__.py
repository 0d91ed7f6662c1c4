"""Reduces the views to frames whose size is bounded, however large the run is."""
