"""Rules that shape answers, each plugged into the core's job. They know a constraint only through its guide.

Reading order: cursor, tracker, forcing, budget, canonical, stops, markers, unmarked_calls, repeats, drops, loops,
duplicates, penalties.
"""
