"""Turns results into text, HTML and other formats. Renderers compute nothing."""
