"""What is done with a model: detection, ablation, compression and explanation."""
