"""The scorer on a tiny model, trial by trial."""

from contextlib import contextmanager

from locos._experiments.lab import Lab
from locos._experiments.scoring import Scorer
from locos._model.checks import verified
from locos._progress import silent
from locos._run.work import Work
from locos._trials.encoding import Encoder
from locos._trials.replies import ReplyRules

REPLY_TOKENS = 4


@contextmanager
def lab_of(model, tokenizer, work=None):
    with verified(model) as engine:
        yield Lab(engine, ReplyRules(Encoder(tokenizer), (), REPLY_TOKENS), work or Work(), silent)


def scored(model, tokenizer, trials, detectors, forced=True):
    with lab_of(model, tokenizer) as lab:
        return Scorer(lab, detectors, forced).score(trials)
