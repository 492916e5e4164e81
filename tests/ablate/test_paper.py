"""The paper's protocol, scaled down, and the commands of its manifest."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file

from locos._ablate.head_sets import HeadPlan
from locos._data.published import passages
from locos._data.tasks import load_task
from locos._files import read_csv
from locos._heads import Shape
from locos._presets import preset_named
from locos._report import figures
from locos._text.probe import Probe, shortened

from support.commands import lines, refused, succeeds, table
from support.shared import shared
from support.tiny import save_tiny, tiny_config, tiny_tokenizer

MANIFEST = yaml.safe_load((Path(__file__).parents[2] / "experiments/manifest.yaml").read_text())
SMALL_DETECTION = ["--forced", "--trials", 6, "--lengths", 180, "--ablation-lengths", 200]
SMALL_ANSWERS = ["--max-new-tokens", 2]
SMALL_STUDY = [*SMALL_DETECTION, *SMALL_ANSWERS, "--preset", "paper"]
SMALL_STUDY += ["--ablation-trials", 3, "--k", 2, "--draws", 1]
COMBINED = ["consensus", "locos-only", "wu-only"]
PLACES = ["Oslo", "Lima", "Kyiv", "Doha", "Bern", "Riga", "Baku", "Suva"]


def data_sets():
    """A few rows of our own in each data set's published format, by the end of its path."""
    needle = {
        "id": "1",
        "needle": "{CHAR} lives by {1}.",
        "questions": {"onehop": "Who has been to {2}?"},
        "character_set": ["Maya", "Omar", "Ivan"],
        "tests": {p: {"input_args": [f"the {p} gate", p]} for p in PLACES},
        "task_template": "Read: {haystack}\n\nQuestion: {question}",
    }
    popqa = ["question\tpossible_answers\ts_pop\to_pop\tobj"]
    popqa += [f'Where is {p}?\t"[""{p}land""]"\t{i}\t{i}\t{p}land' for i, p in enumerate(PLACES)]
    musique = [
        {
            "id": place,
            "paragraphs": [
                {"title": place, "paragraph_text": "It is cold.", "is_supporting": True}
            ],
            "question": "What is it like?",
            "answer": "cold",
            "answer_aliases": [],
            "answerable": True,
        }
        for place in PLACES
    ]
    stories = [{"input": f"Maya went to {p}.", "question": "Where?", "target": p} for p in PLACES]
    return {
        "needle_set.json": json.dumps([needle]),
        ".txt": "The rain fell all day. Nobody went out.\n\n" * 40,
        "test.tsv": "\n".join(popqa),
        "dev.jsonl": "\n".join(map(json.dumps, musique)),
        "0k.json": json.dumps(stories),
    }


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Stands in for the Hub, and gives the manifest's placeholders."""

    def download(_repo, filename, **_):
        end, text = next(item for item in data_sets().items() if filename.endswith(item[0]))
        file = tmp_path / f"hub-{end}"
        file.write_text(text)
        return str(file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    row = {"needle": "Tea is best at noon.", "question": "When?", "real_needle": "at noon"}
    (tmp_path / "needles.jsonl").write_text(json.dumps(row))
    lens = {f"{layer}.weight": torch.eye(32) * 0.1 for layer in range(3)}
    save_file(lens, tmp_path / "lens.safetensors")
    monkeypatch.chdir(tmp_path)
    return {"NEEDLES": "needles.jsonl", "LENS": "lens.safetensors"}


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    monkeypatch.setattr("locos._run.sources.CALIBRATION_PROMPTS", 3)


@pytest.fixture(autouse=True)
def one_drawing(monkeypatch):
    """Every chart is worked out, but only the first is drawn. tests/report draws them all."""
    drawn = {}

    def once(name, key):
        real = getattr(figures, name)

        def first(*args, **options):
            if (name, key(args)) not in drawn:
                drawn[name, key(args)] = real(*args, **options)
            return drawn[name, key(args)]

        monkeypatch.setattr(figures, name, first)

    once("_figure", lambda _: None)
    once("_saved", lambda args: args[1])


def values(run, metric):
    rows = (row for row in read_csv(run / "ablation.csv") if row["metric"] == metric)
    return {(row["task"], row["heads"], int(row["k"])): float(row["value"]) for row in rows}


def test_a_dry_run_plans_the_published_numbers_of_trials(tmp_path, monkeypatch):
    monkeypatch.setattr("locos._run.dry_run._SAMPLE", 2)
    needles = shared("data/nolima/needle_set.json")
    probes = f"nolima={needles},niah={shared('data/niah/needles.jsonl')}"
    folder = config_only(tmp_path / "model", max_position_embeddings=8192)
    result = succeeds(
        *("study", folder, "-o", "unused", "--preset", "paper", "--dry-run", "--json"),
        *("--probes", probes, "--tasks", "probes"),
    )
    trials = {stage["name"]: stage["trials"] for stage in result.json()["stages"]}
    assert (trials["detection"], trials["ablation"]) == (9600, 800)
    assert "non-commercial" in result.stderr
    assert "will be refused" in result.stderr


def test_the_short_preset_is_the_authors_second_protocol():
    settings = preset_named("paper-short").detection({})
    assert (settings.trials, settings.names, settings.depths) == (200, 1, 10)
    assert (len(settings.lengths), settings.lengths[0], settings.lengths[-1]) == (20, 1000, 50_000)


def config_only(folder, **config):
    tiny_config(**config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def test_the_short_preset_stops_at_qwen3s_context(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("locos._run.dry_run._SAMPLE", 1)
    model = config_only(tmp_path / "model", max_position_embeddings=40_960)
    options = "--preset", "paper-short", "--trials", 2, "--dry-run"
    result = succeeds("detect", model, "-o", "unused", *options)
    assert "On nolima, lengths stop at 39684" in result.stderr
    assert "refused" not in result.stderr


@pytest.fixture
def offline(monkeypatch):
    def download(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)


def local_copies(folder, *names):
    """As --data takes them. MuSiQue's rows are longer than any context here."""
    texts = data_sets()
    rows = [json.loads(line) for line in texts["dev.jsonl"].splitlines()]
    for row in rows:
        row["paragraphs"] += [{"title": "Rain", "paragraph_text": "It rained. " * 20}] * 30
    files = {
        "nolima/needle_set.json": texts["needle_set.json"],
        "nolima/haystack/rand_shuffle/rain.txt": texts[".txt"],
        "popqa/sample.tsv": texts["test.tsv"],
        "musique/sample.jsonl": "\n".join(map(json.dumps, rows)),
        "babilong/qa2/0k.json": texts["0k.json"],
        "babilong/qa3/0k.json": texts["0k.json"],
    }
    for name, text in files.items():
        if not names or name.partition("/")[0] in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder


def test_the_small_preset_fits_a_short_context_and_runs_on_local_copies(offline, tmp_path):
    model = config_only(save_tiny(tmp_path / "model"), max_position_embeddings=512)
    run, data = tmp_path / "run", local_copies(tmp_path / "data")
    small = "--forced", "--trials", 4, "--ablation-trials", 2, "--draws", 1, *SMALL_ANSWERS
    succeeds("study", model, "-o", run, "--preset", "paper-small", "--data", data, *small)

    settings = json.loads((run / "run.json").read_text())["settings"]
    assert settings["lengths"] == settings["ablation_lengths"] == [400]
    assert settings["filler"] == str((data / "nolima/haystack/rand_shuffle").resolve())
    accuracy = values(run, "accuracy")
    rivals = {"probes": ["attention", "wu", "bottom"], "parametric": ["wu"], "popqa": ["wu"]}
    for task, own in (rivals | {"musique": [], "babilong": []}).items():
        assert all((task, heads, 1) in accuracy for heads in ("locos", "wu@niah", "random", *own))
    assert ("probes:unanswerable", "none", 0) in accuracy
    outputs = lines(run / "ablation_outputs.jsonl")
    assert all(200 < o["prompt_tokens"] <= 400 for o in outputs if o["task"] == "musique")


@pytest.mark.parametrize(
    ("layers", "heads", "ks"), [(36, 32, [5, 10, 20, 50]), (32, 15, [2, 4, 8, 21])]
)
def test_the_small_preset_ablates_the_papers_share_of_the_heads(layers, heads, ks):
    shape = Shape((heads,) * layers, (heads,) * layers)
    sweeps = preset_named("paper-small").ablations({}, "nolima")
    assert [HeadPlan.of(each, shape, ["locos"]).ks for each in sweeps] == [ks, ks, ks[-1:]]


def test_every_missing_data_set_is_named_before_anything_starts(offline, tmp_path):
    study = "study", "no/such-model", "-o", tmp_path / "run", "--preset", "paper-small"
    message = refused(*study)
    assert "--data DIR, which holds DIR/nolima, DIR/popqa, DIR/musique, DIR/babilong" in message
    data = local_copies(tmp_path / "data", "nolima", "musique")
    assert "which holds DIR/popqa, DIR/babilong." in refused(*study, "--data", data)
    assert "no subfolder" in refused(*study, "--data", data / "nolima")
    assert not (tmp_path / "run/run.json").exists()


def test_shortening_keeps_the_evidence_and_cuts_the_longest_other_paragraphs():
    parts = ["one two three four", "KEY a", "five", "six seven eight", "KEY b"]
    text, evidence = passages((f"T{i}", [(p, "KEY" in p)]) for i, p in enumerate(parts))
    probe = Probe("id", text, "Why?", ("a",), tuple(evidence), "group")
    short = shortened(probe, 6, lambda text: len(text.split()))
    assert short.text == "T1\nKEY a\n\nT2\nfive\n\nT4\nKEY b"
    assert [short.text[start:end] for start, end in short.evidence] == ["KEY a", "KEY b"]


def test_the_authors_control_questions_replace_ours(tmp_path):
    file = tmp_path / "control.csv"
    file.write_text("question,answer,source\nOslo?,Norway,city_country\n1 + 1?,2,arithmetic\n")
    for task, expected in (("cities", ("Oslo?", "Norway")), ("arithmetic", ("1 + 1?", "2"))):
        (probe,) = load_task(f"{task}={file}", None, 0).probes
        assert (probe.question, *probe.answers) == expected


def test_the_whole_preset_runs(inputs, tmp_path):
    model, run = save_tiny(tmp_path / "model", "qwen3"), tmp_path / "run"
    probes = f"nolima,niah={inputs['NEEDLES']}"
    result = succeeds("study", model, "-o", run, *SMALL_STUDY, "--seeds", 2, "--probes", probes)

    accuracy, sampled = values(run, "accuracy"), "+thinking+T0.6+p0.95+k20"
    rq1 = ["locos", "attention", "wu", "wu@niah", "dla", "bottom", "random"]
    assert {heads for task, heads, _ in accuracy if task == "probes"} == {"none", *rq1}
    for task in ("cities", "popqa", "arithmetic", "parametric"):
        assert all((task, heads, 2) in accuracy for heads in ("locos", "wu", "wu@niah", "random"))
    for task in ("musique:steps", "babilong:steps"):
        assert (task + sampled, "wu@niah", 2) in accuracy
    assert values(run, "loss")["text", "locos", 2] != values(run, "loss")["text", "none", 0]
    assert ("probes", "bottom", 2) in values(run, "contribution")
    assert "Nothing was held out" in result.stdout
    assert "Qwen3-8B" in result.stdout
    # The probes and the text share their means. Each of the five other tasks has its own.
    assert len(re.findall(r"^Calibrating: (\d+)/\1 ", result.stderr, re.MULTILINE)) == 6


@pytest.mark.parametrize(
    ("family", "sampled"), [("gemma3", "+T1+p0.95+k64"), ("olmo3", "+T1+p0.95")]
)
def test_each_family_samples_as_the_authors_do(family, sampled, inputs, tmp_path):
    model, run = save_tiny(tmp_path / "model", family), tmp_path / "run"
    part = "--tasks", "babilong:steps", "--heads", "locos", "--seeds", 1
    succeeds("study", model, "-o", run, *SMALL_STUDY, *part)
    assert ("babilong:steps+thinking" + sampled, "locos", 2) in values(run, "accuracy")


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "olmo3"])
def test_the_manifest_samples_as_the_preset_does(family):
    words = MANIFEST["sampling"][family].split()
    given = {
        f[2:].replace("-", "_"): float(v) for f, v in zip(words[::2], words[1::2], strict=True)
    }
    rq5 = preset_named("paper").ablations({}, "nolima", family)[-1]
    assert {name: getattr(rq5, name) for name in ("temperature", "top_p", "top_k")} == {
        "top_k": 0
    } | given


def test_every_command_of_the_manifest_runs(tiny_folder, inputs):
    commands = [c for figure in MANIFEST["figures"].values() for c in figure["commands"]]
    names = inputs | {"MODEL": str(tiny_folder), "SAMPLING": MANIFEST["sampling"]["qwen3"]}
    for command in [*dict.fromkeys(commands), MANIFEST["draw"]]:
        for name, value in names.items():
            command = command.replace(name, value)
        _, *words = shlex.split(command)
        # Of an option given twice, the later counts.
        smaller = {
            "detect": [*SMALL_DETECTION, *SMALL_ANSWERS],
            "ablate": ["--trials", 2, "--k", 4, "--draws", 1, *SMALL_ANSWERS],
            "report": [],
        }
        succeeds(*words, *smaller[words[0]])
    sets = {s["heads"]: set(s["ablated"]) for s in lines(Path("RUN/ablation_heads.jsonl"))}
    scored = {
        f"{r['layer']}-{r['head']}"
        for r in table(Path("RUN/scores/wu@niah.csv"))
        if float(r["score"])
    }
    ours, wu = sets["locos"], sets["wu@niah"] & scored
    assert [sets[name] for name in COMBINED] == [ours & wu, ours - wu, wu - ours]
    accuracy = values(Path("RUN"), "accuracy")
    assert all((task, name, 4) in accuracy for task in ("probes", "niah") for name in COMBINED)
    assert ("probes", "locos-lens", 4) in accuracy
    assert Path("RUN-patching/scores/patching.csv").exists()
    assert list(Path("figures").glob("*.pdf"))
    assert len(MANIFEST["models"]) == 6


def test_a_further_probe_set_scores_as_it_would_alone(tiny_folder, tmp_path):
    options = ["--forced", "--trials", 8, "--lengths", 200, "--detectors", "wu,locos"]
    both, alone = tmp_path / "both", tmp_path / "alone"
    succeeds("detect", tiny_folder, "-o", both, *options)
    succeeds("ablate", both, "--k", 1, "--trials", 4, "--heads", "locos")
    succeeds("detect", tiny_folder, "-o", both, *options, "--probes", "builtin,niah")
    succeeds("detect", tiny_folder, "-o", alone, *options, "--probes", "niah", "--holdout", 0)
    assert read_csv(both / "scores/locos@niah.csv") == read_csv(alone / "scores/locos.csv")
    assert (both / "scores/trials@niah.jsonl").read_text() == (alone / "trials.jsonl").read_text()
    assert (both / "ablation.csv").exists()


def test_an_unknown_task_is_refused_before_the_model_is_loaded(tmp_path):
    message = refused("study", "no/such-model", "-o", tmp_path / "run", "--tasks", "citys")
    assert "citys" in message
    assert "cities" in message
