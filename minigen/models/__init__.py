"""Checkpoints of each family, and what each device needs beyond the core."""
