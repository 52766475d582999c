"""The public engine: the core's batch, with the policies plugged in.

Reading order: request, prompts, job, output, scheduler, ahead, turns, scoring, stream, engine.
"""
