"""Having a serving engine, such as vLLM, write the replies of ablated models."""
