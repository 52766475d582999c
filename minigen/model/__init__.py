"""The model: its config, its weights, and the forward pass. Reading order: config, rope, weights, cache, llama."""
