"""What the run folders put in the page's tables. Each function gives (table, row, text)."""

from itertools import combinations
from pathlib import Path

import numpy as np

from experiments.claims.circuits import circuit_cells, necessity
from locos._names import INTACT, LITERAL, NO_NEEDLE, PARAMETRIC, PROBES, UNANSWERABLE
from locos._report.claims import Conclusion
from locos._report.formatting import cut_count, estimate, number, signed
from locos._report.results import RunReport
from locos._run.folder import Run
from locos._stats import paired_mean

RUNS = {"smol": "SmolLM2-360M", "granite": "granite-4.0-350m"}
# The run of the larger model, and its tasks.
LARGER, LARGER_TASKS = "smol3", {PROBES: "hard probes", "nolima": "NoLiMa"}
LARGER_JOINT = f"{LARGER}-joint/scores/locos-joint.csv"
LENGTHS = (2000, 8000)
K, TOP = 10, 20
RIVALS = {
    "random": "RQ1: LOCOS's heads matter more than random ones",
    "wu": "RQ1: and more than Wu's",
    "attention": "RQ2: and more than those that attention alone finds",
    "bottom": "RQ3: the bottom heads matter less",
}
TASKS = {"xquad": "XQuAD", "babilong": "BABILong", "dev_sample": "HotpotQA"}
METRICS = {"accuracy": "accuracy", "gold_logprob": "gold log-probability"}


def all_cells(folder):
    """By table, row and column, from whichever runs are there."""
    found = {n: s for n in RUNS if (s := _opened(folder / n)) and s.modes}
    for name, report in found.items():
        results = report.modes[0]
        longer = {n: s for n in LENGTHS if (s := _opened(folder / f"{name}-{n}"))}
        parts = [claims(report), downstream(results), lengths(report, longer)]
        if PROBES in results.tasks:
            parts += [setting(report), retrieval(results), recall(results)]
            parts += [relay(report.run.manifest.relay)]
        for table, row, text in (cell for part in parts for cell in part):
            yield table, row, RUNS[name], text
    if (report := _opened(folder / LARGER)) and report.modes:
        yield from larger(report)
    for name, column in RUNS.items():
        for suffix, part in (("scopes", scopes), ("long", long_context), ("fitted", necessity)):
            if (report := _opened(folder / f"{name}-{suffix}")) and report.modes:
                yield from ((table, row, column, text) for table, row, text in part(report))
        if (report := _opened(folder / f"{name}-circuit")) and report.kept:
            yield from ((table, row, column, text) for table, row, text in circuit_cells(report))
    if (report := _opened(folder / "paper-small")) and report.modes:
        yield from paper_small(report)


def paper_small(report):
    """By table, row and column. The page's verdicts on this run are those of `locos report`."""
    results = report.modes[0]
    rows = dict(accuracies(results, PROBES))
    rows["unanswerable question"] = _accuracy(results, UNANSWERABLE, INTACT, 0)
    return (("paper-small", row, "NoLiMa", text) for row, text in rows.items())


def scopes(report):
    """The same heads and trials, ablated from the question on and everywhere."""
    by_mode = {results.mode: results for results in report.modes}
    both = by_mode["query-mean+question"], by_mode["query-mean"]
    (length,) = report.run.settings.ablation_lengths
    yield "scopes", "tokens; trials", f"{length:,}; {both[0].intact(PROBES).n}"
    yield "scopes", "intact", number(both[0].intact(PROBES).value)
    for heads in both[0].rankings(PROBES):
        accuracy = [results.paired(PROBES, [(heads, K)], "accuracy") for results in both]
        own, whole = (each.values[:, 0] for each in accuracy)
        change = signed(paired_mean(own - whole, accuracy[0].groups, 0, (-1, 1)))
        falls = [
            results.paired(PROBES, [(heads, K), (INTACT, 0)], "gold_logprob").values @ [1, -1]
            for results in both
        ]
        text = f"{number(own.mean())}, {number(whole.mean())}: {change}"
        yield "scopes", f"`{heads}`", f"{text}; r = {np.corrcoef(falls)[0, 1]:.3f}"


def long_context(report):
    results = report.modes[0]
    (k,) = results.ks(PROBES, "locos")
    sizes = f"{results.intact(PROBES).n}, {results.group_count(PROBES)}"
    column = {
        "held-out trials, and their facts": sizes,
        "intact": _accuracy(results, PROBES, INTACT, 0),
        "without the needle": _accuracy(results, NO_NEEDLE, INTACT, 0),
    }
    for heads in results.rankings(PROBES):
        fall = results.difference(PROBES, (heads, k), (INTACT, 0), "gold_logprob")
        accuracy = _accuracy(results, PROBES, heads, k)
        column[f"`{heads}`, {k}"] = f"{accuracy}; {signed(fall, 'gold_logprob')}"
    return (("long", *row) for row in column.items())


def claims(report):
    """The verdicts of `locos report`, with RQ1 to RQ4 at the k that every ranking was run at."""
    for claim in _tested(Conclusion(report, k=K), "RQ1", "RQ2", "RQ3", "RQ4"):
        if claim.rival is None:
            yield "claims", "RQ4: the damage is specific to retrieval", claim.verdict
        elif claim.claim != "RQ4" and claim.rival in RIVALS:
            yield "claims", RIVALS[claim.rival], claim.verdict
    for claim in _tested(Conclusion(report), "RQ5"):
        yield "claims", f"RQ5: {_name(claim.task)} suffers too", claim.verdict


def setting(report):
    results, detection = report.modes[0], report.run.detection
    trials = results.intact(PROBES).n
    rows = {
        "heads": str(len(report.run.manifest.model.shape.heads)),
        "detection trials passed": f"{detection.passed} of {detection.trials}",
        "held-out trials, and their facts": f"{trials}, {results.group_count(PROBES)}",
        "intact accuracy": _accuracy(results, PROBES, INTACT, 0),
        "chance": number(results.chance(PROBES)),
        "without the needle": _accuracy(results, NO_NEEDLE, INTACT, 0),
        "on the literal twins": _accuracy(results, LITERAL, INTACT, 0),
    }
    return (("setting", *row) for row in rows.items())


def retrieval(results):
    for heads in filter(_is_named, results.rankings(PROBES)):
        for k in results.ks(PROBES, heads):
            yield "retrieval", f"`{heads}`, {k}", _accuracy(results, PROBES, heads, k)
        if heads != "locos" and (lead := results.difference(PROBES, ("locos", K), (heads, K))):
            yield "leads", f"`{heads}`", signed(lead)


def recall(results):
    yield "recall", "intact", estimate(results.intact(PARAMETRIC))
    for heads in results.rankings(PARAMETRIC):
        for row in results.curve(PARAMETRIC, heads):
            yield "recall", f"`{heads}`, {row.k}", estimate(row)


def downstream(results):
    for task in results.tasks:
        if task not in results.downstream or results.is_part(task):
            continue
        name, k = _name(task), results.ks(task, "locos")[-1]
        yield "downstream", f"{name}, intact", _accuracy(results, task, INTACT, 0)
        for heads in ("locos", "random"):
            yield "downstream", f"{name}, `{heads}`", _accuracy(results, task, heads, k)
        sets = ("locos", k), ("random", k)
        yield "downstream", f"{name}, the difference", signed(results.difference(task, *sets))


def larger(report):
    """By table, row and column, with whichever tasks, rankings and values of k were run."""
    results, detection = report.modes[0], report.run.detection
    for task, column in LARGER_TASKS.items():
        if task in results.tasks:
            sizes = f"{results.intact(task).n}, {results.group_count(task)}"
            passed = f"{detection.passed} of {detection.trials}"
            yield "larger", "detection trials passed", column, passed
            yield "larger", "held-out trials, and their facts", column, sizes
            yield from (("larger", row, column, text) for row, text in accuracies(results, task))
            yield from ((table, row, column, text) for table, row, text in leads(results, task))
    for claim in _tested(Conclusion(report, k=K), "RQ1"):
        if claim.rival in RIVALS:
            yield "larger leads", RIVALS[claim.rival], LARGER_TASKS[claim.task], claim.verdict
    if PARAMETRIC in results.tasks:
        for row, text in accuracies(results, PARAMETRIC):
            yield "larger recall", row, "both", text


def accuracies(results, task):
    yield "intact", _accuracy(results, task, INTACT, 0)
    for heads in results.rankings(task):
        for k in results.ks(task, heads):
            yield f"`{Path(heads).stem}`, {k}", _accuracy(results, task, heads, k)


def leads(results, task):
    for heads in ("random", "wu"):
        sets = ("locos", K), (heads, K)
        if results.get(task, heads, K):
            for metric, name in METRICS.items():
                lead = signed(results.difference(task, *sets, metric), metric)
                yield "larger leads", f"{name}: `locos` minus `{heads}`", lead
    for metric, name in METRICS.items():
        if lead := results.difference(task, (LARGER_JOINT, K), ("locos", 2 * K), metric):
            row = f"{name}: `locos-joint`, {K}, minus `locos`, {2 * K}"
            yield "larger leads", row, signed(lead, metric)


def relay(found):
    if found:
        yield "relay", "intact", estimate(found.intact, "attention")
        yield "relay", "the difference", estimate(found.difference, "attention")


def lengths(report, longer):
    if not longer:
        return
    reports = {report.run.settings.lengths[0]: report} | longer
    for length, each in reports.items():
        detection = each.run.detection
        yield "lengths", f"passed at {length:,}", f"{detection.passed} of {detection.trials}"
        halves = round(TOP * detection.stability["locos"], 1)
        yield "lengths", f"shared by two halves of the facts at {length:,}", str(halves)
    for a, b in combinations(reports, 2):
        shared = {*reports[a].best("locos", TOP)} & {*reports[b].best("locos", TOP)}
        yield "lengths", f"shared by {a:,} and {b:,}", str(len(shared))
    results = report.modes[0]
    for heads in (heads for heads in results.rankings(PROBES) if not _is_named(heads)):
        for k in results.ks(PROBES, heads):
            found = results.difference(PROBES, ("locos", k), (heads, k))
            yield "transfer", f"the difference, k = {k}", signed(found)


def _tested(conclusion, *names):
    return [c for c in conclusion.claims if c.claim in names and c.verdict != "not tested"]


def _name(task):
    return next(TASKS[key] for key in TASKS if key in task)


def _accuracy(results, task, heads, k):
    row = results.get(task, heads, k)
    return estimate(row) + (f", {cut_count(cut)} cut" if (cut := results.cut(row)) else "")


def _is_named(heads):
    """Or else it is a file of heads, from another run."""
    return not Path(heads).suffix


def _opened(path):
    return RunReport(path.name, Run.open(path)) if (path / "trials.jsonl").exists() else None
