"""Computes what charts and the timeline show. Drawing them is left to the templates."""
