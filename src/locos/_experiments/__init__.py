"""Detection, ablation sweeps and their controls."""
