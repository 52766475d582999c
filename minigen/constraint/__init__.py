"""From a pattern or a schema to token masks. Nothing here knows about models.

Reading order: charset, terms, pattern, spelling, distinct, endings, tokensets, masks, guide, schema/, kinds.
"""
