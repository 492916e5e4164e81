import shutil

import pytest

from support.synthetic_runs import full_run

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    return full_run(tmp_path_factory.mktemp("full"), warnings=["Few facts back this ranking."])


@pytest.fixture(scope="module")
def tab():
    """One for all the tests of a file, since opening a tab takes longer than most of them."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if path is None:
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser.new_page(offline=True, has_touch=True)


@pytest.fixture
def visit(tab):
    """Opens a file. The test fails on any console message, script error, dialog or request."""
    problems, files = [], set()

    def requested(request):
        if request.url not in files and not request.url.startswith("data:"):
            problems.append(request.url)

    def open_page(file, width=1280, color_scheme="light"):
        files.add(file.as_uri())
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(media="screen", color_scheme=color_scheme)
        tab.goto(file.as_uri())
        return tab

    listeners = {
        "request": requested,
        "console": lambda message: problems.append(str(message)),
        "pageerror": lambda error: problems.append(str(error)),
        "dialog": lambda dialog: (problems.append(dialog.message), dialog.dismiss()),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert problems == []


@pytest.fixture
def show(visit, tmp_path):
    def open_html(html, **options):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        return visit(tmp_path / "page.html", **options)

    return open_html
