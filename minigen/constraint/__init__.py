"""The constraints that users write. Each holds one term, knows no model, and may be shared freely."""

from minigen.constraint.base import Constraint
from minigen.constraint.json_schema import JsonSchema
from minigen.constraint.text import Choice, Grammar, Regex

__all__ = ["Choice", "Constraint", "Grammar", "JsonSchema", "Regex"]
