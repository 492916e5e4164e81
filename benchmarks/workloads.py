"""The probes that the benchmarks run on. They need no download."""

import json

from locos._data.builtin import facts, names
from locos._options import DetectSettings
from locos._run.sources import read_source

EASY = {"kinds": "what", "level": "easy"}


def needles(folder):
    """The built-in facts as a needle file in NoLiMa's format. Returns its name for --probes."""
    entries = [
        {
            "id": relation.name,
            "needle": own[0].fill(relation.needle, "{CHAR}"),
            "questions": {"onehop": own[0].fill(relation.who, "")},
            "character_set": names()[:3],
            "tests": {"only": {"input_args": []}},
            "task_template": "{haystack}\n\nQuestion: {question} Answer with the name only.",
        }
        for relation, own in facts().items()
    ]
    file = folder / "needles.json"
    file.write_text(json.dumps(entries))
    return f"nolima={file}"


def grid(folder, **settings):
    """One needle, at each length and depth."""
    return read_source(DetectSettings.of(probes=needles(folder), holdout=0, **settings))


def builtin(**settings):
    return read_source(DetectSettings.of(**EASY, **settings))
