"""Fill a schema from a text of any length. The model reads the text, and code checks each value against it.

Reading order: extraction has the steps. shapes and nodes are its two trees. questions, chunks and reader ask the
model. grounding finds each value in the text. amounts, dates, mentions and normalization convert numbers, dates and
times. merging joins the answers, names searches more closely for lists of names, and pruning makes the value fit.
"""
