import pytest

from support.commands import succeeds
from support.synthetic_runs import detected_run


@pytest.mark.parametrize("heads", [8, 4])
@pytest.mark.parametrize(
    ("settings", "trials", "cause"),
    [({}, 60, None), ({"forced": True}, 60, "forced"), ({}, 30, "trials (60 and 30")],
)
def test_a_report_of_several_runs_says_when_their_probes_differ(
    tmp_path, settings, trials, cause, heads
):
    first = detected_run(tmp_path / "a", detectors=["locos"])
    second = detected_run(
        tmp_path / "b", detectors=["locos"], trials=trials, query_heads=(heads,) * 12
    )
    second.manifest.settings |= settings
    second.save_manifest()
    printed = succeeds("report", first.path, second.path, "-o", tmp_path / "page.html").stdout
    for text in (printed, (tmp_path / "page.html").read_text("utf-8")):
        assert f"The probes differ in {cause}" in text if cause else "probes differ" not in text


def test_runs_with_no_detector_in_common_are_not_passed_over_in_silence(tmp_path):
    runs = [detected_run(tmp_path / name, detectors=[name]).path for name in ("locos", "wu")]
    assert "no detector in common" in succeeds("report", *runs).stdout
