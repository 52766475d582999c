"""Between a conversation and tokens: templates, and how each model writes its thoughts and its calls."""
