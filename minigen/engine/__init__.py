"""Running requests.

Reading order: request, sampler, budget, cursor, loops, trail, answer, drafts, job, prefixes, batch, engine.
"""
