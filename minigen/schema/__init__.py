"""From a JSON Schema to a term, in two stages: `keywords` says what is valid, and `values` how to write it.

What is valid: formulas, logic, strings, formats, numbers, ranges, digits, document, intent, keywords.
Python's types: classes, spellings.
How it is written: branches, layout, unique, values.
"""
