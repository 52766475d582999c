"""The constraints that users write. Stored pickles name `minigen.constraint.kinds`, so it keeps that path."""
