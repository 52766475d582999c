"""Fill a schema with quotes from a text of any length. `extraction.py` gives the steps in order."""
