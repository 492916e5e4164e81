"""Stored citations do not outlast a change to the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import locos

from support.commands import lines, succeeds, write_lines


def test_a_change_to_the_source_computes_citations_anew(tiny_folder, tmp_path):
    row = {"question": "Who moved?", "passages": ["Yuki moved."], "answer": "Yuki did."}
    output = tmp_path / "out.jsonl"
    words = "cite", tiny_folder, write_lines(tmp_path / "rows.jsonl", [row]), "-o", output
    words += "--checker", "none"
    succeeds(*words)
    assert lines(output)[0]["passage_scores"] != [0.125]
    edited = shutil.copytree(Path(locos.__file__).parent, tmp_path / "edited" / "locos")
    (file,) = edited.glob("_cite/job.py")
    with file.open("a") as source:
        source.write("\n_passage_scores = lambda *_: [0.125]\n")
    environment = os.environ | {"PYTHONPATH": str(edited.parent)}
    subprocess.run([sys.executable, "-m", "locos", *words], env=environment, check=True)
    assert lines(output)[0]["passage_scores"] == [0.125]
