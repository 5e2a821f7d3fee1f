import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from mumu_ingestion.sandbox import bubblewrap_problem

REPOSITORY = Path(__file__).resolve().parents[1]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests run side by side, and torch's threads slow each other down badly when cores are shared.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_itemcollected(item):
    if "open_page" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def plain_loggers():
    """A command that ran in this process has taken over the project's loggers, and set their level."""
    for name in [name for name in logging.root.manager.loggerDict if name.startswith("mumu")]:
        if "." not in name:
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = [], True
            logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def need():
    """need(condition, reason) skips a test that lacks something, or fails it when CI=true."""

    def check(condition, reason):
        if not condition:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session")
def shared_data(need):
    folder = Path(os.environ.get("MUMU_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
    need(folder.is_dir(), f"the real test data is not at {folder}; set MUMU_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def java(need):
    need(shutil.which("java"), "Java is not installed")


@pytest.fixture(scope="session")
def bubblewrap(need):
    problem = bubblewrap_problem()
    need(problem is None, problem)


@pytest.fixture(scope="session")
def mumu():
    """mumu("score", ..., status=0) runs the command in a process of its own and checks its exit status."""

    def run(*arguments, status=0, env=None, **options):
        command = [sys.executable, "-m", "mumu", *map(str, arguments)]
        environment = {**os.environ, **(env or {})}
        done = subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=900, **options
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def browser(need):
    """Chromium, with a drawn pattern for a camera."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    need(chromium, "Chromium is not installed")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(
            executable_path=chromium,
            chromium_sandbox=os.geteuid() != 0,
            args=["--disable-background-networking", "--use-fake-device-for-media-stream"],
        )
        yield launched
        launched.close()


@pytest.fixture
def open_page(browser):
    """open_page(path, width) shows a page in Chromium and checks that it fits and loads nothing else."""

    def show(path, width=1200):
        page = browser.new_page(viewport={"width": width, "height": 900})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.resolve().as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.resolve().as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    return show
