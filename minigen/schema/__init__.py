"""From a JSON Schema to a term, in two stages: `keywords` says what is valid, and `grammar` how to write it.

Reading order: logic, strings, formats, numbers, document, keywords, layout, grammar, classes.
"""
