"""An OpenAI-compatible server. `import minigen` does not load it.

`transport` speaks HTTP, and `http` runs the engine for each call. A route (`chat`, `completions`, `responses`) turns a
body into requests, and their updates into a reply or events. `fields` and `route` hold what the routes share.
"""
