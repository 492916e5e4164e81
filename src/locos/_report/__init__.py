"""Pages, figures and terminal summaries, as pure functions of a run folder."""
