"""Whatever is exported reads back as the same ranking, for any shape of model."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from locos._errors import InputError
from locos._export.job import FORMATS
from locos._export.kv_heads import KV_FORMATS
from locos._export.reading import read_heads
from locos._heads import Head, Shape

from support.exported_runs import GROUPED, HYBRID, export_heads, run_with_scores, signed_scores

pytestmark = pytest.mark.filterwarnings("ignore::locos._run.scores.TieWarning")

# (query heads, KV heads) of a layer
LAYERS = st.sampled_from([(0, 0), (1, 1), (2, 2), (4, 1), (6, 2), (12, 3)])
SHAPES = (
    st.one_of(
        st.lists(LAYERS, min_size=1, max_size=12),
        st.builds(lambda layer, depth: [layer] * depth, LAYERS, st.integers(1, 12)),
    )
    .map(lambda layers: Shape(*zip(*layers, strict=True)))
    .filter(lambda shape: shape.heads)
)


@st.composite
def scored_models(draw):
    """Small whole numbers times a power of two: many ties, and means without rounding."""
    shape = draw(SHAPES)
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    spread, scale = draw(st.sampled_from([2, 1000])), 2.0 ** draw(st.integers(-60, 60))
    trials = rng.integers(-spread, spread, (draw(st.sampled_from([1, 4])), len(shape.heads)))
    trials[:, rng.integers(len(shape.heads))] = 1
    return shape, (trials * scale).astype(np.float32)


def expected_order(shape, trials, format):
    """Groups of query heads with their scores, best first: one head each, or a KV head's."""
    means = dict(zip(shape.heads, trials.mean(axis=0, dtype=float), strict=True))
    groups = {}
    for head in shape.heads:
        unit = Head(head.layer, shape.kv_head(head)) if format in KV_FORMATS else head
        groups.setdefault(unit, []).append(head)
    scored = [(group, max(means[head] for head in group)) for group in groups.values()]
    return sorted(scored, key=lambda pair: -pair[1])


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(model=scored_models(), data=st.data())
def test_every_export_reads_back(model, data):
    shape, trials = model
    with tempfile.TemporaryDirectory() as folder:
        run = run_with_scores(Path(folder, "run"), shape, trials)
        for format in FORMATS:
            groups, scores = zip(*expected_order(shape, trials, format), strict=True)
            k = data.draw(st.none() | st.integers(1, len(groups)), label=format)
            check_export(run, format, groups, scores, k)


def check_export(run, format, groups, scores, k):
    shape = run.manifest.model.shape
    result = export_heads(run, format, "locos", run.path.parent / format, k=k)
    ranking = read_heads(run.path.parent / format, shape)
    # Heads that score 0 fill up no k.
    k = k and len(np.trim_zeros(scores[:k], "b"))
    selected = [head for group in groups[:k] for head in group]
    assert len(result.selected) == len(groups[:k])
    assert sorted(ranking) == (sorted(selected) if format in ("csv", "qrhead") else shape.heads)
    if format == "compresskv":
        for layer in range(shape.layers):
            ours = [head for [head] in groups if head.layer == layer]
            assert [head for head in ranking if head.layer == layer] == ours
    elif format in KV_FORMATS:
        # KV heads that tie are in a random order.
        score = {head: own for group, own in zip(groups, scores, strict=True) for head in group}
        found = ranking.top(len(selected))
        assert sorted(found) == sorted(selected)
        assert [score[head] for head in found] == [score[head] for head in selected]
    else:
        assert ranking.top(len(selected)) == selected


@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"qrhead"}))
@pytest.mark.parametrize(
    ("shape", "other"),
    [
        (GROUPED, Shape((8,) * 13, (2,) * 13)),
        (GROUPED, Shape((8,) * 11, (2,) * 11)),
        (GROUPED, Shape((16,) * 12, (4,) * 12)),
        (Shape((4,) * 5, (2,) * 5), HYBRID),
    ],
)
def test_a_whole_export_is_refused_for_another_model(tmp_path, format, shape, other):
    run = run_with_scores(tmp_path / "run", shape, signed_scores(shape))
    export_heads(run, format, None, tmp_path / "out")
    with pytest.raises(InputError, match=f"model of {shape.layers} layers") as refusal:
        read_heads(tmp_path / "out", other)
    assert str(other) in str(refusal.value)


def test_a_runs_own_scores_are_a_head_file(tmp_path):
    run = run_with_scores(tmp_path, HYBRID, signed_scores(HYBRID))
    assert read_heads(tmp_path / "scores/locos.csv", HYBRID) == run.scores("locos").top()


def test_selected_rows_that_fill_a_grid_are_not_taken_for_a_smaller_model(tmp_path):
    run = run_with_scores(tmp_path / "run", GROUPED, -np.arange(96, dtype=np.float32)[None])
    export_heads(run, "csv", None, tmp_path / "out", k=16)
    assert read_heads(tmp_path / "out", GROUPED) == GROUPED.heads[:16]
