"""Progress with time left, on stderr: a bar on a terminal, a plain line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

# `with progress(label, total) as advance`, then `advance(count)` as items are done.
Advance = Callable[[int], None]
Progress = Callable[[str, int], AbstractContextManager[Advance]]

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def silent(_label: str, _total: int) -> Iterator[Advance]:
    yield lambda _count: None


def visible(label: str, total: int) -> AbstractContextManager[Advance]:
    if not total:
        return silent(label, total)
    return _bar(label, total) if sys.stderr.isatty() else _lines(label, total)


@contextmanager
def _bar(label: str, total: int) -> Iterator[Advance]:
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description:<12}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)


@contextmanager
def _lines(label: str, total: int) -> Iterator[Advance]:
    started = time.monotonic()
    done, printed = 0, -float("inf")

    def advance(count: int) -> None:
        nonlocal done, printed
        done += count
        elapsed = time.monotonic() - started
        if done and (done == total or elapsed - printed >= _SECONDS_BETWEEN_LINES):
            printed = elapsed
            left = timedelta(seconds=round(elapsed * (total - done) / done))
            print(f"{label}: {done}/{total} in {elapsed:.0f} s, {left} left", file=sys.stderr)

    yield advance
