"""The probes that the benchmarks run on. They need no download."""

import json

from locos._data.builtin import facts, names
from locos._options import DetectSettings
from locos._run.sources import read_source

EASY = {"kinds": "what", "level": "easy"}


def grid(folder, **settings):
    """Built-in facts as a needle file in NoLiMa's format: one needle, at each length and depth."""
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
    return read_source(DetectSettings.of(probes=f"nolima={file}", holdout=0, **settings))


def builtin(**settings):
    return read_source(DetectSettings.of(**EASY, **settings))
