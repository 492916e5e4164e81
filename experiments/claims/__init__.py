"""The paper's claims, judged on the runs that runs.sh makes, and written to docs/results.md."""
