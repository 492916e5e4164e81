"""A few probes for tiny models, and their scores from the product and from the oracle."""

import warnings

import numpy as np

import locos
from locos._data.files import read_probes
from locos._text.encoding import Encoder

from support import oracle

DETECTORS = ("locos", "attention", "dla", "wu", "wu-strict", "locos-exact")
_FILLER = "The road ran along the river, and the morning was cold. "
# A random model copies only by luck, so the needles are full of their answers.
_FAR = "It was Maya Maya Maya Maya who came."
_NEAR = "Then Omar Omar Omar Omar Omar left"


def rows(filler=3):
    """Two questions on one context, one on a context that starts alike, and a bare prompt.

    The far needle lies outside a sliding window, and the near one partly inside.
    """
    context = f"{_FILLER}{_FAR} {_FILLER * filler}{_NEAR}"
    return [
        {"context": context, "question": "Who came?", "answer": "Maya Maya", "evidence": _FAR},
        {"context": context, "question": "Who?", "answer": "Omar Omar Omar", "evidence": _NEAR},
        {"context": _FILLER * 2 + _NEAR, "question": "And?", "answer": "Omar", "evidence": _NEAR},
        {
            "prompt": f"{_FILLER}{_NEAR} the cold road with",
            "answer": "Omar Omar",
            "evidence": _NEAR,
        },
    ]


def encode(tokenizer, probes, **options):
    return Encoder(tokenizer, **options).encode_all(read_probes(probes))


def question_start(trial):
    """Where blinding starts. Without a question, a prompt's last 32 tokens stand for one."""
    return max(trial.context or len(trial.tokens) - 32, trial.needle[-1] + 1)


def _detected(model, tokenizer, probes, detectors, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Too few trials|.* is unstable|The model does about")
        return locos.detect(model, tokenizer, probes, detectors, progress=False, **options)


def detect(model, tokenizer, probes=None, detectors=DETECTORS, forced=True, **options):
    """By detector, the product's score for each head."""
    scores = _detected(model, tokenizer, probes or rows(), detectors, forced=forced, **options)
    return {name: scores[name].values for name in detectors}


def by_trial(model, tokenizer, probes, detectors, forced=True, **options):
    """For each probe, the scores of the detectors that count it."""
    numbered = [row | {"id": str(number)} for number, row in enumerate(probes)]
    scores = _detected(model, tokenizer, numbered, detectors, forced=forced, **options)
    found = [{} for _ in probes]
    for name in detectors:
        try:
            counted = scores[name].best_trials(scores.heads[0], len(probes))
        except locos.InputError:  # A detector that counts no trial has no scores.
            continue
        values = [row for row in scores[name].by_trial if not np.isnan(row).all()]
        for number, row in zip(sorted(int(trial["id"]) for trial in counted), values, strict=True):
            found[number][name] = row
    return found


def expected(model, tokenizer, probes=None, **options):
    """By detector, the oracle's mean over the probes, with their answers forced."""
    trials = encode(tokenizer, probes or rows())
    return mean(
        [oracle.scores(model, tokenizer, t.tokens, t.gold, t.needle, **options) for t in trials]
    )


def mean(trials):
    return {name: np.mean([trial[name] for trial in trials], axis=0) for name in trials[0]}


def assert_close(found, wanted, tolerance=1e-4):
    """Each detector's scores agree to a fraction of its largest."""
    for name, scores in found.items():
        limit = tolerance * np.abs(wanted[name]).max()
        np.testing.assert_allclose(scores, wanted[name], rtol=0, atol=limit, err_msg=name)
