"""The one error that users are meant to see."""


class TraceMLError(Exception):
    """Bad usage or input. The message names the cause and the fix; the CLI exits with code 2."""


def missing_extra(module: str, extra: str) -> TraceMLError:
    """The error for a feature whose optional dependency is not installed."""
    return TraceMLError(
        f"This needs {module}, which is not installed. "
        f'In a clone of TraceML, run: pip install ".[{extra}]"'
    )
