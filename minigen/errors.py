"""The errors that minigen raises. The core defines them, since it imports nothing above itself."""

from minigen.core.errors import ConstraintError, MinigenError, ModelError, RequestError

__all__ = ["ConstraintError", "MinigenError", "ModelError", "RequestError"]
