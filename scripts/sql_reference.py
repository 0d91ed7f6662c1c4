"""Rewrites the reference in docs/sql.md from the descriptions in analyzer/views/*.sql."""

from pathlib import Path

from traceml.analyzer import views

PAGE = Path(__file__).resolve().parent.parent / "docs" / "sql.md"
KEYS = ("run", "attempt", "rank", "step")


def page() -> str:
    introduction, marker, _ = PAGE.read_text().partition("-->\n")
    lines = []
    for view in map(views.view, views.NAMES):
        lines += ["", f"### {view.name}", "", view.about, "", "| Column | Meaning |", "|---|---|"]
        lines += [
            f"| `{name}` | {text} |" for name, text in view.columns.items() if name not in KEYS
        ]
    return introduction + marker + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
