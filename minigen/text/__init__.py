"""Between text and tokens: the bytes of each token, encoding, and chat templates."""
