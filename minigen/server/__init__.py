"""An OpenAI-compatible server: `wire` is the format, `http` the transport. `import minigen` does not load it."""
