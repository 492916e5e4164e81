"""Reading prompts into a cache, and answering them."""
