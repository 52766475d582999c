"""The runtime: the core's batch, with the policies plugged in.

Reading order: request, prompts, plan, slow, job, output, reports, scheduler, prefixes, speculation, overlap,
thread, scoring.
"""
