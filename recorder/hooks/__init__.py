"""One file for each thing that is hooked. Hooks append to the log, and decide nothing."""
