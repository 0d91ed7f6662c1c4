"""The on-disk format: all that the recorder and the analyzer share."""
