"""One colour per phase and per severity, in every format.

Every pair stays apart under simulated red and green colour blindness. Each is one of a terminal's
256 colours, so that a phase looks the same there as in a browser.
"""

import os
from typing import TextIO

PHASE_COLOURS = {
    "input": "#ffaf00",
    "h2d": "#d7d787",
    "forward": "#5fafff",
    "backward": "#005fd7",
    "sync": "#af5faf",
    "optimizer": "#00af5f",
    "checkpoint": "#d75f00",
    "eval": "#afd7ff",
    "compile": "#87005f",
    "gc": "#5f5f00",
    "other": "#878787",
}
SEVERITY_COLOURS = {"info": "#00875f", "warning": "#d78700", "critical": "#ff5f5f"}

_CUBE_LEVELS = (0x00, 0x5F, 0x87, 0xAF, 0xD7, 0xFF)


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def terminal_code(colour: str) -> int:
    """The number of one of the colours above among a terminal's 256."""
    red, green, blue = (_CUBE_LEVELS.index(level) for level in bytes.fromhex(colour[1:]))
    return 16 + 36 * red + 6 * green + blue


def paint(text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
    """`text` between terminal escapes."""
    codes = ["1"] * bold + ["2"] * dim + ([f"38;5;{terminal_code(colour)}"] if colour else [])
    return f"\x1b[{';'.join(codes)}m{text}\x1b[0m" if codes and text else text
