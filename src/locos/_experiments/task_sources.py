"""What --tasks names, read and checked before any model is loaded."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from locos._errors import InputError
from locos._experiments.material import Material, warn_if_cut
from locos._experiments.outcomes import names_the_answer
from locos._probes.files import read_probes
from locos._probes.needle_sets import is_needle_set
from locos._run.records import LITERAL, PROBES, TEXT
from locos._run.work import content_key
from locos._settings import AblateSettings, DetectSettings
from locos._tasks import is_task, load_task
from locos._tasks.task import Task
from locos._trials.replies import MAX_NEW_TOKENS


@dataclass(frozen=True)
class Sweep:
    """The settings of one ablation command, with the tasks that the run cannot supply."""

    settings: AblateSettings
    # By their place in --tasks.
    tasks: Mapping[str, Task]
    needle_sets: Mapping[str, Material]
    hashes: Mapping[str, str]

    @classmethod
    def read(cls, settings: AblateSettings, run: DetectSettings) -> "Sweep":
        tasks, needle_sets, hashes = {}, {}, {}
        for spec in settings.tasks:
            if spec in (PROBES, LITERAL, TEXT):
                continue
            if is_needle_set(spec):
                whole = {"probes": spec, "holdout": 0, "kinds": (), "level": None, "needles": None}
                needle_sets[spec] = Material.read(run.model_copy(update=whole))
                hashes[spec] = needle_sets[spec].hash
            elif is_task(spec):
                tasks[spec] = task = load_task(spec, settings.trials, run.seed)
                # More trials keep the first, so it stands for a pinned source. A copy may change.
                known = load_task(spec, None, run.seed).probes if "=" in spec else task.probes[:1]
                hashes[spec] = content_key([(p.text, p.question, p.answers) for p in known])
            elif Path(spec).exists():
                rows = read_probes(Path(spec))
                hashes[spec] = content_key(list(map(asdict, rows)))
                warn_if_cut(spec, len(rows), settings.trials)
                tasks[spec] = Task(
                    spec, rows[: settings.trials], names_the_answer, MAX_NEW_TOKENS, multiline=False
                )
            else:
                raise InputError(
                    f"--tasks {spec} is neither a probe file nor one of: {PROBES}, {LITERAL}, "
                    f"{TEXT}, cities, popqa, arithmetic, musique, babilong, nolima, niah."
                )
        return cls(settings, tasks, needle_sets, hashes)
