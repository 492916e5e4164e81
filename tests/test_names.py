import pytest

from locos._names import Ablation, parent_task, parse_ranking, parse_task


@pytest.mark.parametrize(
    ("name", "base", "options", "kind"),
    [
        ("probes", "probes", "", None),
        ("probes:literal+mine", "probes:literal", "+mine", "literal"),
        ("probes+thinking+mine:who", "probes:who", "+thinking+mine", "who"),
        ("probes+more.jsonl+mine", "probes+more.jsonl", "+mine", None),
    ],
)
def test_a_task_is_what_it_asks_and_how_it_is_graded(name, base, options, kind):
    task = parse_task(name)
    assert (task.base, task.options, task.probe_kind) == (base, options, kind)


def test_only_a_kind_of_question_has_a_parent():
    assert parent_task("babilong:steps+T1:qa2") == "babilong:steps+T1"
    assert not any(map(parent_task, ["babilong", "babilong:steps", "probes:literal+mine"]))


@pytest.mark.parametrize(
    ("name", "parts", "control"),
    [
        ("wu@niah", ("wu", "niah", ""), None),
        ("layer-random:wu@niah", ("layer-random", "", "wu@niah"), "layer-random"),
        ("random", ("random", "", ""), "random"),
        ("mine:heads.csv", ("mine:heads.csv", "", ""), None),
    ],
)
def test_a_ranking_is_a_detector_or_a_control(name, parts, control):
    assert (parse_ranking(name), parse_ranking(name).control) == (parts, control)


@pytest.mark.parametrize("label", ["output-zero", "query-mean+raw", "query-zero+decode+raw"])
def test_a_mode_is_written_as_it_was_read(label):
    assert Ablation.of_label(label, (), None).label == label
