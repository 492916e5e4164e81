"""The model, the stored results, and the layout of a table."""

import json
import random
import time
from functools import cached_property

import numpy as np

from locos._model.checks import verified
from locos._model.loading import Source
from locos._run.journal import Journal, content_key
from locos._stats import mean_interval, paired_mean
from locos._text.encoding import Encoder


class Bench:
    def __init__(self, options):
        self.options, self.source = options, Source(options.model, device=options.device)
        self.encoder = Encoder(self.source.tokenizer())
        options.work.mkdir(parents=True, exist_ok=True)
        self.journal = Journal(options.work)
        self.spent = 0.0

    @cached_property
    def model(self):
        with verified(model := self.source.model()):
            return model

    def clock(self):
        """On a CPU, its time, which other processes leave alone."""
        return time.process_time() if self.model.device.type == "cpu" else time.perf_counter()

    def stored(self, compute, *asked):
        """None if it would have to be computed and --seconds are spent."""
        key = content_key(self.options.model, compute.__name__, repr(asked))
        if self.journal.get(key) is None and self.spent < self.options.seconds:
            began = self.clock()
            self.journal.put({key: compute(self, *asked)})
            self.spent += self.clock() - began
        return self.journal.get(key)

    def measured(self, compute, batches, *more):
        """The cases and their results. The cases of a batch share their passages."""
        for cases in batches[: self.options.questions]:
            found = self.stored(compute, [case.query for case in cases], *more)
            if found is None:
                return
            yield from zip(cases, found, strict=True)

    def half(self, items, half=None):
        middle = len(items) // 2
        own = items[:middle] if (half or self.options.half) == "first" else items[middle:]
        return random.Random(0).sample(own, len(own))

    def rows(self, name):
        text = (self.options.data / name).read_text(encoding="utf-8")
        return [*map(json.loads, text.splitlines())] if name.endswith("l") else json.loads(text)


def print_means(title, values, groups):
    print(f"\n{len(groups)} cases in {len(set(groups))} groups")
    print(f"| method | {title} | cite minus it |\n|---|---|---|")
    for name, own in values.items():
        lead = paired_mean(np.subtract(values["cite"], own), groups)
        print(f"| {name} | {cell(*mean_interval(own, groups))} | {cell(*lead[:3])} |")


def cell(value, low, high):
    return f"{value:z.2f} [{low:z.2f}, {high:z.2f}]"
