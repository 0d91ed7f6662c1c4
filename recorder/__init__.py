"""Runs inside the training process. It stores facts and judges nothing.

From a hook to a row: `hooks/` append to the log of `events`; `fold` turns the log into steps, with
`step_boundary` and `evaluation`; `reader` runs it off the step's path; `writer/` stores the rows.
"""
