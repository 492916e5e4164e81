"""The scorer on a tiny model, trial by trial."""

from contextlib import contextmanager
from dataclasses import replace

from locos._detect.detector_list import DetectorList
from locos._detect.scoring import Scorer
from locos._detectors import DETECTORS
from locos._model.checks import verified
from locos._run.journal import Journal
from locos._run.runner import Runner
from locos._text.replies import ReplyRules

REPLY_TOKENS = 4


class Endless(Runner):
    """No token ends a reply, as in the plain loops that these are compared with."""

    def with_eos(self, rules):
        return rules


@contextmanager
def runner_of(model, tokenizer, folder=None):
    with verified(model) as engine:
        yield replace(Endless.of(engine, tokenizer), journal=Journal(folder))


def scorer_of(runner, detectors, forced=True, lens=None):
    detector_list = DetectorList({name: DETECTORS[name] for name in detectors}, lens)
    return Scorer(runner, detector_list, ReplyRules(runner.encoder(), (), REPLY_TOKENS), forced)


def scored(model, tokenizer, trials, detectors, forced=True):
    with runner_of(model, tokenizer) as runner:
        return scorer_of(runner, detectors, forced).score(trials)
