"""Times steps on a CUDA device, without ever waiting for it."""
