"""The rounds of a joint choice of heads, as units of work in the journal."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from locos._ablation import Ablation
from locos._detectors.joint import Round
from locos._experiments.passes import lead_up_start
from locos._experiments.runner import Runner, condition_keys
from locos._model.edits import ablating
from locos._model.observing import Watch
from locos._model.patching import fade
from locos._model.stores import Reuse
from locos._run.journal import content_key
from locos._run.trial_store import Scored, TrialStore
from locos._trials.encoding import Trial
from locos._trials.packing import pack, trunks


def measure_round(
    runner: Runner,
    trials: Sequence[Trial],
    mode: Ablation,
    calibration: Sequence[Trial],
    chosen: Sequence[int],
) -> Round:
    """Each head's effect on the gold's first token, with the ``chosen`` ablated at every position.

    The contexts are read again in each round: all their caches would not fit, and this way the
    chosen heads are ablated just as the test will ablate them.
    """
    engine, trials = runner.engine, [trial.forcing for trial in trials]
    ablation = replace(mode, heads=tuple(engine.anatomy.shape.heads[i] for i in chosen))
    every = replace(mode, heads=tuple(engine.anatomy.shape.heads))
    condition = condition_keys([ablation, every], calibration)
    starts = [lead_up_start(trial, len(trial.tokens) - 1) for trial in trials]
    keys = [
        content_key("joint", trial.tokens, trial.needle, start, trial.gold[0], condition)
        for trial, start in zip(trials, starts, strict=True)
    ]
    stored = TrialStore(runner.journal, {name: name for name in Round._fields})
    distinct = {key: index for index, key in enumerate(keys)}

    def found(index: int) -> dict[str, np.ndarray]:
        return result.scores if (result := stored.get(keys[index])) else {}

    def lacks(index: int, _condition: str) -> bool:
        return distinct[keys[index]] == index and not found(index)

    is_due = any(lacks(index, "") for index in range(len(trials)))
    means = runner.means(calibration, mode) if is_due and mode.needs_means else None
    contexts = [trial.tokens[:start] for trial, start in zip(trials, starts, strict=True)]
    packs = pack([trial.tokens for trial in trials], runner.room.answering(1))
    # What a pack shares with the one before it stays in the store.
    store, cuts = engine.store(), trunks(contexts, packs)

    def work(number: int, members: Sequence[int], _conditions: object) -> Iterator[Any]:
        texts, results = [contexts[i] for i in members], {}
        with ablating(engine.anatomy, ablation, means):
            for roots in store.read(texts, [*map(len, texts)], Reuse(cuts[number])):
                own = [members[at] for at in roots]
                watches = [
                    Watch(root, trials[i].tokens[len(root) :], trials[i].gold[:1])
                    for i, root in zip(own, roots.values(), strict=True)
                ]
                faded = fade(engine, store, watches, [trials[i].needle for i in own], mode, means)
                for at, i in enumerate(own):
                    scores = {name: x[at].numpy() for name, x in faded._asdict().items()}
                    results[keys[i]] = Scored("", None, scores=scores)
        yield stored.records(results), len(members)

    runner.complete(f"Choosing head {len(chosen) + 1}", trials, packs, [""], lacks, work)
    by_trial = [*map(found, range(len(trials)))]
    return Round(*(np.stack([each[name] for each in by_trial]) for name in Round._fields))
