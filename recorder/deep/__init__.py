"""Deep mode: time and memory for each layer, and the layer in which an exception arose."""
