"""The layers between the core's terms and a mask. Nothing here knows about models or JSON Schema.

More languages: edges, parts, boolean, lazy, spelling, assertions, unicode, pattern, gbnf, rules.
No dead ends: ropes, endings, speller.
Fast masks: trie, columns, walks, masks, guide.
Bounded cost: limits, waiting, job_guide.
"""
