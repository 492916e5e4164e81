"""Needle sets as `--probes` reads them, and their probes without a model."""

from types import SimpleNamespace

from locos._options import DetectSettings
from locos._run.sources import read_source


def read(spec, filler=None):
    return read_source(DetectSettings.of(probes=spec, filler=filler))


def grid(source, side, *, measure, overhead, trials=None, **settings):
    """The side's whole grid unless `trials` is given. A chat template takes `overhead` tokens."""
    frame = object()
    encoder = SimpleNamespace(
        limit=None, frame=frame, measure=lambda text: overhead if text is frame else measure(text)
    )
    return source.changed(**settings).probes(side, encoder, trials or 10**6)
