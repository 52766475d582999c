"""The errors that minigen raises. Each message names the cause and its place."""


class MinigenError(Exception):
    """The base of every error that bad input can cause."""


class ConstraintError(MinigenError):
    """A pattern or schema is malformed, cannot be enforced, or matches nothing."""


class ModelError(MinigenError):
    """A checkpoint cannot be found, read or run."""


class RequestError(MinigenError):
    """A prompt or an option is not acceptable."""
