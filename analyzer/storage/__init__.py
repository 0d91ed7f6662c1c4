"""Finds the files of a run, checks them, and presents them to DuckDB as tables."""
