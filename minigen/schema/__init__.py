"""From a JSON Schema to a term, in two stages: `keywords` says what is valid, and `values` how to write it.

What is valid: formulas, logic, strings, formats, numbers, digits, document, intent, keywords, classes.
How it is written: branches, layout, unique, values.
"""
