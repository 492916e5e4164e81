"""Find a language model's retrieval heads, prove them by ablation, and put them to use."""
