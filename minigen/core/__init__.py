"""A whole small engine, which imports nothing else of minigen."""
