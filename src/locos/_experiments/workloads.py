"""A sweep's tasks as trials, each with the way in which it is answered and marked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from locos._errors import InputError
from locos._experiments.material import EVALUATION_TRIALS, Material
from locos._experiments.outcomes import Grade, names_the_answer
from locos._experiments.task_sources import Sweep
from locos._model.decoding.sampling import Sampling
from locos._probes.builtin import Design
from locos._probes.passages import passages
from locos._probes.probe import Probe
from locos._probes.splits import without_evidence
from locos._run.records import LITERAL, NO_NEEDLE, PARAMETRIC_TASKS, PROBES, TEXT
from locos._settings import AblateSettings
from locos._trials.encoding import Encoder
from locos._trials.replies import ReplyRules


@dataclass(frozen=True)
class Workload:
    name: str
    probes: Sequence[Probe]
    reader: ReplyRules
    grade: Grade = names_the_answer
    # A run for each; None is greedy.
    samplings: Sequence[Sampling | None] = (None,)
    # False for a text, which has only a loss.
    is_graded: bool = True
    # A control is answered by the intact model alone.
    is_control: bool = False
    # What the name stands for, where the run does not settle that.
    content: object = None

    @property
    def metrics(self) -> list[str]:
        if not self.is_graded:
            return ["loss"]
        # Where the model reasons first, the gold's chance straight after the prompt says nothing.
        reasons = self.reader.encoder.thinks or self.reader.stop == "never"
        return ["accuracy", "rouge_l", *["gold_logprob"] * (not reasons)]


def workloads(
    sweep: Sweep, material: Material, reader: ReplyRules, designs: Sequence[Design]
) -> Iterator[Workload]:
    """The tasks that were asked for, and after them the controls of the held-out probes."""
    settings, encoder = sweep.settings, reader.encoder
    limit = material.settings.max_new_tokens or material.settings.ablation_max_new_tokens
    own = replace(reader, max_new_tokens=limit or reader.max_new_tokens)

    def held_out(source: Material, *, literal: bool = False) -> list[Probe]:
        if literal and not source.is_builtin:
            raise InputError("Only the built-in probes have literal twins.")
        return source.probes("evaluation", encoder, designs, settings.trials, literal=literal)

    for spec in settings.tasks:
        if spec in (PROBES, LITERAL):
            yield Workload(spec, held_out(material, literal=spec == LITERAL), own)
        elif spec == TEXT:
            texts = passages(settings.trials or EVALUATION_TRIALS)
            silent = ReplyRules(_thinking(encoder, thinks=False), reader.eos, max_new_tokens=1)
            yield Workload(TEXT, texts, silent, is_graded=False)
        elif spec in sweep.needle_sets:
            source = sweep.needle_sets[spec]
            answering = replace(reader, max_new_tokens=limit or source.max_new_tokens)
            yield Workload(source.name, held_out(source), answering, content=sweep.hashes[spec])
        else:
            yield _of_task(sweep, spec, reader, material.settings.seed)
    if PROBES in settings.tasks:
        if material.is_builtin and LITERAL not in settings.tasks:
            yield Workload(LITERAL, held_out(material, literal=True), own, is_control=True)
        yield Workload(NO_NEEDLE, without_evidence(held_out(material)), own, is_control=True)


def _of_task(sweep: Sweep, spec: str, reader: ReplyRules, seed: int) -> Workload:
    task, settings = sweep.tasks[spec], sweep.settings
    if task.name in PARAMETRIC_TASKS:
        # They stand beside the probes in the dissociation score, so they are answered alike.
        settings = AblateSettings(max_new_tokens=settings.max_new_tokens)
    encoder = _thinking(reader.encoder, thinks=settings.thinking or reader.encoder.thinks)
    limit = settings.max_new_tokens or task.max_new_tokens
    name = task.name + "+thinking" * settings.thinking
    workload = Workload(
        name=name,
        probes=task.probes,
        reader=ReplyRules(encoder, reader.eos, limit, "never" if task.multiline else "line"),
        grade=task.grade,
        content=(sweep.hashes[spec], limit),
    )
    if not settings.temperature:
        return workload
    seeds = range(seed, seed + settings.seeds)
    return replace(
        workload,
        name=f"{name}+T{settings.temperature:g}" + f"+p{settings.top_p:g}" * (settings.top_p < 1),
        samplings=[Sampling(settings.temperature, settings.top_p, each) for each in seeds],
    )


def _thinking(encoder: Encoder, *, thinks: bool) -> Encoder:
    if encoder.thinks == thinks:
        return encoder
    return Encoder(encoder.tokenizer, thinks=thinks, limit=encoder.limit)
