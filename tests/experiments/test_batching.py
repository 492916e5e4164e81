"""Kept prefixes, smaller batches and stopping early change no result."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from locos._ablation import Ablation
from locos._experiments import detection
from locos._experiments.job import make_lab
from locos._experiments.material import Material
from locos._experiments.scoring import Scorer
from locos._heads import Head
from locos._model.checks import verified
from locos._model.decoding.sampling import Sampling
from locos._progress import silent
from locos._run.work import Work
from locos._settings import DetectSettings
from locos._trials.packing import Room, common_prefix, pack, trunks, unique_tokens

from support import oracle
from support.tiny import tiny_model, tiny_tokenizer

GRID = DetectSettings.of(
    probes="niah", lengths="200,260", depths=4, trials=10, holdout=0, max_new_tokens=3
)
SMALL = Room(64, 2)


def grid_lab(engine, room=SMALL):
    material = Material.read(GRID)
    lab = replace(make_lab(engine, tiny_tokenizer(), material, Work(), silent), room=room)
    return lab, lab.reader.encoder.encode_all(material.detection(lab.reader.encoder, []))


def scores(lab, trials):
    results = Scorer(lab, ["locos"], forced=True).score(trials)
    return np.stack([result.scores["locos"] for result in results])


def count_rows(model):
    counted = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: counted.append(args[0].numel())
    )
    return counted


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3-next"])
def test_a_kept_prefix_gives_the_scores_of_one_prompt_at_a_time(family):
    with verified(tiny_model(family)) as engine:
        lab, trials = grid_lab(engine)
        together = scores(lab, trials)
        engine.shares_cache = False
        alone = np.concatenate([scores(replace(lab, work=Work()), [trial]) for trial in trials])
    assert np.abs(together - alone).max() <= 1e-4 * np.abs(alone).max()


def test_a_prefix_is_read_about_once_however_many_packs_share_it():
    model = tiny_model()
    with verified(model) as engine:
        lab, trials = grid_lab(engine, Room(64, 1))
        rows = count_rows(model)
        scores(lab, trials)
    prompts = [trial.tokens for trial in trials]
    prefill = sum(rows) - sum(len(trial.gold) for trial in trials)
    assert prefill < unique_tokens(prompts) + 32 * len(trials) < sum(map(len, prompts))


def test_a_pack_rounds_the_same_whether_or_not_its_prefix_was_kept():
    with verified(tiny_model()) as engine:
        lab, trials = grid_lab(engine)
        unbroken, resumed = scores(lab, trials), replace(lab, work=Work())
        put = resumed.work.put

        def put_and_stop(records):
            put(records)
            raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(resumed.work, "put", put_and_stop)
            for _ in range(4):
                with pytest.raises(KeyboardInterrupt):
                    scores(resumed, trials)
        assert np.array_equal(scores(resumed, trials), unbroken)


@pytest.mark.parametrize("seed", range(20))
def test_packs_that_share_a_prefix_cut_it_alike(seed):
    rng = random.Random(seed)
    stem = [rng.randrange(9) for _ in range(400)]
    prompts = [
        (*stem[: rng.randrange(400)], *(rng.randrange(9) for _ in range(rng.randrange(1, 90))))
        for _ in range(30)
    ]
    packs = pack(prompts, Room(rng.choice([1, 100]), rng.choice([1, 4])))
    assert sorted(i for members in packs for i in members) == list(range(30))
    cuts = trunks(prompts, packs)
    for members, own in zip(packs, cuts, strict=True):
        for others, theirs in zip(packs, cuts, strict=True):
            first = prompts[members[0]][:-1]
            shared = min(common_prefix(first, prompts[i][:-1]) for i in members + others)
            assert [cut for cut in own if cut <= shared] == [cut for cut in theirs if cut <= shared]
        assert all(prompts[i][:-1][:cut] == first[:cut] for i in members for cut in own)
    assert any(cuts)


def test_running_out_of_memory_shrinks_the_batch_and_then_the_chunk():
    model, ablations = tiny_model(), [Ablation(), Ablation((Head(2, 1),), "output-zero")]
    with verified(model) as engine:
        lab, trials = grid_lab(engine, Room())
        wanted = scores(lab, trials), lab.answers("", trials, ablations)

        def run_out(_module, args):
            if args[0].shape[1] > 70:
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

        model.model.layers[1].mlp.register_forward_pre_hook(run_out)
        lab = replace(lab, work=Work())
        with pytest.warns(UserWarning, match="smaller batches"):
            found = scores(lab, trials), lab.answers("", trials, ablations)
        assert engine.tap.rows == 64
    assert found[0] == pytest.approx(wanted[0], abs=1e-4 * float(np.abs(wanted[0]).max()))
    for ours, theirs in zip(found[1], wanted[1], strict=True):
        assert [outcome.output for outcome in ours] == [outcome.output for outcome in theirs]


def test_memory_that_no_batch_fits_is_reported():
    model = tiny_model()
    with verified(model) as engine:
        lab, trials = grid_lab(engine)

        def run_out(*_):
            raise torch.OutOfMemoryError

        model.model.layers[1].mlp.register_forward_pre_hook(run_out)
        with pytest.warns(UserWarning, match="smaller"), pytest.raises(MemoryError):
            scores(lab, trials)


@pytest.mark.parametrize(
    ("trials", "overlap", "expected"), [(None, 0.9, 16), (None, 0.5, 40), (40, 0.9, 40)]
)
def test_detection_stops_once_the_ranking_is_stable(monkeypatch, trials, overlap, expected):
    monkeypatch.setattr(detection, "ROUND", 16)
    monkeypatch.setattr(detection, "split_half_overlap", lambda *_: overlap)
    settings = DetectSettings.of(forced=True, trials=trials, most_trials=40, lengths=160)
    with verified(tiny_model()) as engine:
        lab = make_lab(engine, tiny_tokenizer(), Material.read(settings), Work(), silent)
        found = detection.detect(lab, Material.read(settings), [], None)
        fixed = Material.read(settings.model_copy(update={"trials": expected}))
        plain = detection.detect(replace(lab, work=Work()), fixed, [], None)
    assert (found.summary.trials, found.summary.stopped_early) == (expected, expected < 40)
    assert found.scores["locos"].values == pytest.approx(plain.scores["locos"].values, abs=1e-5)


def test_a_sampled_reply_depends_on_its_seed_and_not_on_its_batch():
    model = tiny_model()
    with verified(model) as engine:
        lab, trials = grid_lab(engine, Room())

        def replies(own, sampling):
            (found,) = replace(lab, work=Work(), sampling=sampling).answers("", own)
            return [outcome.output for outcome in found]

        first = replies(trials, Sampling(1.0, 1.0, 0))
        assert replies(trials[3:4], Sampling(1.0, 1.0, 0)) == first[3:4]
        assert replies(trials, Sampling(1.0, 1.0, 1)) != first
        (cold,) = replies(trials[:1], Sampling(1e-4, 1.0, 0))
    assert cold == lab.reader.text(trials[0], oracle.greedy(model, trials[0].tokens, 3))
