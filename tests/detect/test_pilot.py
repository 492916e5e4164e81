"""The pilot's choice, given a stand-in for a model of known skill."""

from types import SimpleNamespace

from locos._detect.ranking import pilot_warnings, run_pilot
from locos._options import DetectSettings
from locos._run.records import PilotResult
from locos._run.runner import Answered
from locos._run.sources import read_source
from locos._text.encoding import Encoder

from support.tiny import tiny_tokenizer


def pilot(skills, longest=10_000, earlier=(), **options):
    """``skills`` gives, by "kind-level", how many of the 16 trials come out right.

    Hard probes of more than ``longest`` tokens all fail.
    """
    seen = []

    def run(job):
        trials = job.trials
        side, kind, level, *_ = trials[0].probe.id.split("-")
        seen.append(side)
        is_beyond = level == "hard" and len(trials[0].tokens) > longest
        right = 0 if is_beyond else skills.get(f"{kind}-{level}", 0)
        return [[Answered(t.probe.answers[0] * (i < right), 0) for i, t in enumerate(trials)]]

    source = read_source(DetectSettings.of(**options)).after(earlier)
    results = run_pilot(SimpleNamespace(run=run), source, Encoder(tiny_tokenizer()))
    assert set(seen) <= {"detection"}
    return source.after(results).designs, pilot_warnings(results)


def test_each_kind_gets_the_hardest_level_within_reach():
    skills = {"what-easy": 16, "what-hard": 12, "who-easy": 14, "who-hard": 6}
    assert pilot(skills) == ([("what", "hard"), ("who", "easy")], [])


def test_a_kind_at_chance_is_dropped():
    assert pilot({"what-easy": 9, "who-easy": 5, "who-hard": 4}) == ([("what", "easy")], [])


def test_a_weak_but_real_skill_is_better_than_none():
    assert pilot({"what-easy": 6, "who-easy": 7}) == ([("what", "easy")], [])


def test_a_model_that_can_do_none_is_told_so():
    designs, (warning,) = pilot({"who-easy": 4})
    assert len(designs) == 1
    assert "did none" in warning


def test_the_users_choice_needs_no_pilot():
    assert pilot({}, kinds="who", level="hard") == ([("who", "hard")], [])


def test_a_level_that_the_held_out_facts_cannot_fill_is_not_tried():
    skills = {"what-easy": 16, "what-hard": 16}
    assert pilot(skills, kinds="what", holdout=0.1) == ([("what", "easy")], [])


def test_a_level_must_be_within_reach_at_the_held_out_length():
    skills, options = {"what-easy": 16, "what-hard": 16}, {"kinds": "what", "lengths": 400}
    assert pilot(skills, 500, **options)[0] == [("what", "hard")]
    assert pilot(skills, 500, **options, ablation_lengths=800)[0] == [("what", "easy")]


def test_a_run_keeps_the_choice_that_it_made():
    made = PilotResult(kind="who", level="easy", accuracy=1, chance=0.25, n=16, chosen=True)
    assert pilot({"what-hard": 16}, earlier=[made]) == ([("who", "easy")], [])
