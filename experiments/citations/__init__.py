"""Measure `locos cite` against its rivals, one table at a time. docs/results.md has the results.

Each data set is halved by question: choices are made on the first half, and reported on the
second. Questions come in a seeded order and finished ones are kept in --work, so a run that is
stopped has measured a random sample, and the same command carries on.
"""
