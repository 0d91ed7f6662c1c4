"""Fixtures that look at what the product shows: a browser and a terminal."""

import shutil
import subprocess

import pytest

from tests.processes import environment
from tests.scenes import Terminal, hostile_run

# Without these Chromium calls home as it starts.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """By module, because Playwright keeps an event loop running for as long as it is open."""
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    """A tab that fails its test if it logs an error or asks for anything but local pages."""
    tab = browser.new_page(viewport={"width": 1280, "height": 800})
    tab.set_default_timeout(120_000)
    problems, requests = [], []
    tab.on("console", lambda line: line.type == "error" and problems.append(line.text))
    tab.on("pageerror", lambda error: problems.append(error.stack))
    tab.on("request", lambda request: requests.append(request.url))
    yield tab
    tab.close()
    assert problems == []
    assert [url for url in requests if not url.startswith(("file:", "http://localhost:"))] == []


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    return hostile_run(tmp_path_factory.mktemp("hostile"))


@pytest.fixture
def terminal(tmp_path_factory):
    """A shell in a tmux of our own, 100 columns by 30 rows."""
    if shutil.which("tmux") is None:
        pytest.skip("no tmux on PATH")
    folder = tmp_path_factory.mktemp("tmux")
    # However long a slow machine lets a job print, its first lines must still be there.
    (folder / "tmux.conf").write_text("set -g history-limit 100000\n")
    tmux = ["tmux", "-u", "-f", str(folder / "tmux.conf"), "-S", str(folder / "socket")]
    settings = environment(LANG="C.UTF-8", LC_ALL="C.UTF-8", NO_COLOR="", HISTFILE="/dev/null")
    shell = f"env PS1='ready> ' PATH='{settings['PATH']}' bash --norc --noprofile"
    start = ["new-session", "-d", "-x", "100", "-y", "30", "-c", str(folder), shell]
    subprocess.run([*tmux, *start], env=settings, check=True)
    yield Terminal(tmux, folder)
    subprocess.run([*tmux, "kill-server"], check=False)
