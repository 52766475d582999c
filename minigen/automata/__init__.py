"""From a pattern or a schema to token masks. Nothing here knows about models.

Reading order: cache, charset, terms, assertions, pattern, spelling, distinct, endings, tokensets, walks, masks,
guide, schema/, kinds.
"""
