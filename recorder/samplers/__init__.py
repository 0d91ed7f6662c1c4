"""Looks at the process from the side: its stack, its system and its settings."""
