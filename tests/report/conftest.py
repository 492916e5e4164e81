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
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if path is None:
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails on any console message, script error, dialog or request."""
    problems, pages = [], []

    def open_page(file, width=1280, **options):
        def check(request):
            if request.url != file.as_uri() and not request.url.startswith("data:"):
                problems.append(request.url)

        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        pages.append(page)
        page.on("request", check)
        for event in ("console", "pageerror"):
            page.on(event, lambda problem: problems.append(str(problem)))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.goto(file.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []
