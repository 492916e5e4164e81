import numpy as np
import pytest

import locos
from locos._heads import Shape

from support.exported_runs import run_with_scores

SHAPE = Shape((3, 3), (1, 1))


def folder(path, values, shape=SHAPE, detector="locos"):
    return run_with_scores(path, shape, np.array([values] * 2, np.float32), detector).path


def test_two_runs_are_compared_as_folders_or_as_scores(tmp_path):
    a, b = folder(tmp_path / "a", [6, 5, 4, 3, 2, 1]), folder(tmp_path / "b", [6, 4, 3, 1, 2, 5])
    for found in (locos.compare(a, str(b), k=2), locos.compare(locos.load_scores(a), b, k=2)):
        # The ranks differ by 0, 1, 1, 2, 0 and 4, and 5 of the 15 pairs change places.
        assert found.spearman == pytest.approx(1 - 6 * 22 / (6 * 35))
        assert found.kendall == pytest.approx((10 - 5) / 15)
        assert (found.overlap, found.shared, found.moved) == (0.5, [(0, 0)], [(1, 2), (0, 1)])
    table = found.to_table()
    assert len(table) == 6
    assert table[0] == {"layer": 1, "head": 2, "rank_a": 6, "rank_b": 2, "score_a": 1, "score_b": 5}
    assert "1 of the top 2 shared (0.7 by chance)" in repr(found)
    assert "<td>1-2</td><td>6 → 2</td>" in found._repr_html_()


def test_heads_that_never_scored_neither_agree_nor_move(tmp_path):
    a, b = folder(tmp_path / "a", [0, 0, 0, 0, 0, 1]), folder(tmp_path / "b", [0] * 6)
    assert (locos.compare(a, a).overlap, locos.compare(a, a).moved) == (1, [])
    found = locos.compare(a, b)
    assert (found.spearman, found.kendall, found.overlap, found.k) == (None, None, 0, 6)


def test_what_cannot_be_compared_is_refused(tmp_path):
    a = folder(tmp_path / "a", range(6))
    with pytest.raises(locos.InputError, match=r"2 layers x 3 heads.*3 layers x 2 heads"):
        locos.compare(a, folder(tmp_path / "b", range(6), Shape((2,) * 3, (1,) * 3)))
    with pytest.raises(locos.InputError, match="no 'locos' scores"):
        locos.compare(a, folder(tmp_path / "c", range(6), detector="wu"))
    with pytest.raises(locos.InputError, match="k = 0"):
        locos.compare(a, a, k=0)
