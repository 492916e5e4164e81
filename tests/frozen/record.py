"""Store the results of the locos on the path as the expected ones.

    PYTHONPATH=RELEASE/src:tests python -m frozen.record [CASE...]

Name only the cases that are new, or whose change is meant and is in the changelog.
"""

import json
import sys
import tempfile
from pathlib import Path

from frozen.cases import CASES, prepare, result_of
from frozen.comparing import EXPECTED

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = prepare(Path(temporary))
        for name in sys.argv[1:] or CASES:
            parts = result_of(name, folder).items()
            text = ",\n".join(f"{json.dumps(key)}: {json.dumps(part)}" for key, part in parts)
            (EXPECTED / f"{name}.json").write_text(f"{{\n{text}\n}}\n")
