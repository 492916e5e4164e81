"""Cached prefixes, smaller batches and stopping early change no result."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import locos
from locos._detect import ranking
from locos._heads import Head
from locos._model.checks import verified
from locos._model.decoding import Sampling
from locos._names import Ablation
from locos._options import DetectSettings
from locos._run.journal import Journal
from locos._run.runner import Runner, reply_job
from locos._run.sources import read_source
from locos._text.batching import (
    BatchLimits,
    common_prefix,
    make_batches,
    shared_prefixes,
    unique_tokens,
)

from support import oracle
from support.scorers import scorer_of
from support.tiny import tiny_model, tiny_tokenizer

GRID = DetectSettings.of(
    probes="niah", lengths="200,260", depths=4, trials=10, holdout=0, max_new_tokens=3
)
SMALL = BatchLimits(64, 2)


def grid_runner(engine, limits=SMALL):
    runner = replace(Runner.of(engine, tiny_tokenizer()), limits=limits)
    encoder = runner.encoder()
    return runner, encoder.encode_all(read_source(GRID).probes("detection", encoder, GRID.trials))


def afresh(runner):
    return replace(runner, journal=Journal())


def scores(runner, trials):
    return np.stack([each.scores["locos"] for each in scorer_of(runner, ["locos"]).score(trials)])


def answers(runner, trials, *ablations, **options):
    rules = read_source(GRID).rules(runner.encoder())
    return runner.run(reply_job("", trials, rules, *ablations, **options))


def count_rows(model):
    counted = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: counted.append(args[0].numel())
    )
    return counted


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3-next"])
def test_a_cached_prefix_gives_the_scores_of_one_prompt_at_a_time(family):
    with verified(tiny_model(family)) as engine:
        runner, trials = grid_runner(engine)
        together = scores(runner, trials)
        engine.shares_cache = False
        alone = np.concatenate([scores(afresh(runner), [trial]) for trial in trials])
    assert np.abs(together - alone).max() <= 1e-4 * np.abs(alone).max()


def test_a_prefix_is_read_about_once_however_many_batches_share_it():
    model = tiny_model()
    with verified(model) as engine:
        runner, trials = grid_runner(engine, BatchLimits(64, 1))
        rows = count_rows(model)
        scores(runner, trials)
    prompts = [trial.tokens for trial in trials]
    prefill = sum(rows) - sum(len(trial.gold) for trial in trials)
    assert prefill < unique_tokens(prompts) + 32 * len(trials) < sum(map(len, prompts))


def test_a_batch_rounds_the_same_whether_or_not_its_prefix_was_cached():
    with verified(tiny_model()) as engine:
        runner, trials = grid_runner(engine)
        unbroken, resumed = scores(runner, trials), afresh(runner)
        put = resumed.journal.put

        def put_and_stop(records):
            put(records)
            raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(resumed.journal, "put", put_and_stop)
            for _ in range(4):
                with pytest.raises(KeyboardInterrupt):
                    scores(resumed, trials)
        assert np.array_equal(scores(resumed, trials), unbroken)


@pytest.mark.parametrize("seed", range(20))
def test_batches_that_share_a_prefix_split_it_alike(seed):
    rng = random.Random(seed)
    stem = [rng.randrange(9) for _ in range(400)]
    prompts = [
        (*stem[: rng.randrange(400)], *(rng.randrange(9) for _ in range(rng.randrange(1, 90))))
        for _ in range(30)
    ]
    batches = make_batches(prompts, BatchLimits(rng.choice([1, 100]), rng.choice([1, 4])))
    assert sorted(i for members in batches for i in members) == list(range(30))
    cuts = shared_prefixes(prompts, batches)
    for members, own in zip(batches, cuts, strict=True):
        for others, theirs in zip(batches, cuts, strict=True):
            first = prompts[members[0]][:-1]
            shared = min(common_prefix(first, prompts[i][:-1]) for i in members + others)
            assert [cut for cut in own if cut <= shared] == [cut for cut in theirs if cut <= shared]
        assert all(prompts[i][:-1][:cut] == first[:cut] for i in members for cut in own)
    assert any(cuts)


def test_running_out_of_memory_shrinks_the_batch_and_then_the_chunk():
    model, ablations = tiny_model(), [Ablation(), Ablation((Head(2, 1),), "output-zero")]
    with verified(model) as engine:
        runner, trials = grid_runner(engine, BatchLimits())
        wanted = scores(runner, trials), answers(runner, trials, ablations)

        def run_out(_module, args):
            if args[0].shape[1] > 70:
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

        engine.structure.blocks[1].mlp.register_forward_pre_hook(run_out)
        runner = afresh(runner)
        with pytest.warns(UserWarning, match="smaller batches"):
            found = scores(runner, trials), answers(runner, trials, ablations)
        assert engine.hook.rows == 64
    assert found[0] == pytest.approx(wanted[0], abs=1e-4 * float(np.abs(wanted[0]).max()))
    for ours, theirs in zip(found[1], wanted[1], strict=True):
        assert [outcome.output for outcome in ours] == [outcome.output for outcome in theirs]


def test_memory_that_no_batch_fits_is_reported():
    model = tiny_model()
    with verified(model) as engine:
        runner, trials = grid_runner(engine)

        def run_out(*_):
            raise torch.OutOfMemoryError

        engine.structure.blocks[1].mlp.register_forward_pre_hook(run_out)
        with pytest.warns(UserWarning, match="smaller"), pytest.raises(MemoryError):
            scores(runner, trials)


@pytest.mark.parametrize(
    ("trials", "overlap", "expected"), [(None, 0.9, 16), (None, 0.5, 40), (40, 0.9, 40)]
)
def test_detection_stops_once_the_ranking_is_stable(monkeypatch, trials, overlap, expected):
    monkeypatch.setattr(ranking, "CHECK_EVERY", 16)
    monkeypatch.setattr(ranking, "split_half_overlap", lambda *_: overlap)
    monkeypatch.setattr("locos._run.sources.ProbeSource.trial_count", trials or 40)
    options = {"forced": True, "lengths": 160, "detectors": "locos", "progress": False}
    found = locos.detect(tiny_model(), tiny_tokenizer(), trials=trials, **options)
    assert found.trials == expected
    monkeypatch.undo()
    plain = locos.detect(tiny_model(), tiny_tokenizer(), trials=expected, **options)
    assert found.values == pytest.approx(plain.values, abs=1e-5)


def test_a_sampled_reply_depends_on_its_seed_and_not_on_its_batch():
    model = tiny_model()
    with verified(model) as engine:
        runner, trials = grid_runner(engine, BatchLimits())

        def replies(own, sampling):
            (found,) = answers(afresh(runner), own, sampling=sampling)
            return [outcome.output for outcome in found]

        first = replies(trials, Sampling(1.0, 1.0, 0))
        assert replies(trials[3:4], Sampling(1.0, 1.0, 0)) == first[3:4]
        assert replies(trials, Sampling(1.0, 1.0, 1)) != first
        (cold,) = replies(trials[:1], Sampling(1e-4, 1.0, 0))
    assert cold == read_source(GRID).rules(runner.encoder()).text(
        trials[0], oracle.greedy(model, trials[0].tokens, 3)
    )
