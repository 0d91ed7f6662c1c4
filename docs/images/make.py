"""Remakes card.svg and report.png from a sample run. It needs playwright, and chromium on PATH.

python docs/images/make.py [RUN]
"""

import io
import re
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.text import Text

from traceml.analyzer.analyze import analyze
from traceml.analyzer.report.formats import render
from traceml.analyzer.report.terminal import WIDTH

HERE = Path(__file__).resolve().parent
# Without these Chromium calls home as it starts.
QUIET = ["--no-first-run", "--disable-background-networking", "--disable-component-update"]


def card_picture(analysis):
    console = Console(file=io.StringIO(), width=WIDTH, record=True)
    console.print(Text.from_ansi(render(analysis, "text", colour=True).rstrip()))
    svg = console.export_svg(title=f"traceml analyze {analysis.summary.run.name}")
    # The viewer's own monospace font will do, and needs no download.
    svg = re.sub(r"@font-face\s*{[^}]*}", "", svg)
    (HERE / "card.svg").write_text(re.sub(r"\n\s*", "\n", svg), encoding="utf-8")


def report_picture(analysis):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1100, "height": 1200})
        page.set_content(render(analysis, "html"))
        chart = page.locator(".chart").first.bounding_box()
        first_screen = {"x": 0, "y": 0, "width": 1100, "height": chart["y"] + chart["height"]}
        page.screenshot(path=HERE / "report.png", clip=first_screen)


if __name__ == "__main__":
    run = analyze(sys.argv[1] if sys.argv[1:] else HERE.parents[1] / "sample_traces/input_bound")
    card_picture(run)
    report_picture(run)
