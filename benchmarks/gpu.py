"""`make test-gpu`: the tests marked cuda, then ratios on a random model. It installs nothing.

On the device "cpu" the model is tiny, and the run shows only that this code works.
"""

import os
import re
import subprocess
import sys
import time
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Imported only to read a file that needs them.
UNUSED = {"chardet", "openpyxl", "pyarrow"}
# The model, the tokens of a prompt, and those of a long reply.
SIZES = {"cuda": ("qwen3-8b", 16384, 200), "cpu": ("tiny", 1000, 8)}


def missing():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
        "dependencies"
    ]
    names = {"pytest", *(re.match(r"[\w-]+", each)[0] for each in required)} - UNUSED
    modules = {name: name.replace("-", "_") for name in names}
    modules |= {"pyyaml": "yaml", "markdown-it-py": "markdown_it"}
    return sorted(name for name in names if not find_spec(modules[name]))


def main(device):
    if device not in SIZES:
        sys.exit(f"DEVICE is cuda or cpu, not {device}. CUDA_VISIBLE_DEVICES chooses the GPUs.")
    if names := missing():
        sys.exit(f"{sys.executable} lacks {', '.join(names)}. Install that, or set PYTHON.")
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. `make test-gpu DEVICE=cpu` runs without one.")
    name = torch.cuda.get_device_name() if device == "cuda" else "a CPU"
    print(f"torch {torch.__version__} on {name}", flush=True)

    model, length, reply = SIZES[device]
    shared = f"--model {model} --device {device} --dtype bfloat16 --length {length}"
    steps = (
        "-m pytest -q -m cuda tests/model/test_devices.py",
        f"benchmarks/engine.py {shared} --tokens {reply} --rounds 1",
        f"benchmarks/cache.py {shared} --calibration 0",
        f"benchmarks/commands.py {shared}",
    )
    paths = [str(ROOT / "src"), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.update(LOCOS_TEST_DEVICE=device, HF_HUB_OFFLINE="1")
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    # Time on a GPU is scarce, so a failure does not stop the later steps.
    failed = []
    for step in steps:
        print(f"\n$ python {step}", flush=True)
        started = time.perf_counter()
        if subprocess.run([sys.executable, *step.split()], cwd=ROOT, check=False).returncode:
            failed.append(step)
        print(f"({time.perf_counter() - started:.0f} s)", flush=True)
    if failed:
        sys.exit("\n".join(["\nFailed:", *failed]))


if __name__ == "__main__":
    main(sys.argv[1])
