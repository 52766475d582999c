"""Running requests. Reading order: request, sampler, budget, cursor, loops, drafts, job, prefixes, batch, engine."""
