"""Places in a schema document, and what a `$ref` points to. Nothing is ever fetched."""

import functools
import re
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from minigen.core.errors import ConstraintError

DRAFTS = {"draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019, "2020-12": 2020}
MAPS_OF_SCHEMAS = {"properties", "patternProperties", "dependencies", "dependentSchemas", "$defs", "definitions"}
HOLDS_DATA = {"enum", "const", "default", "examples"}


class Place(NamedTuple):
    """A value in the document, with its JSON pointer and the URI that its references are relative to."""

    value: Any
    pointer: str
    base: str

    def error(self, problem: str) -> ConstraintError:
        return ConstraintError(f"{problem} at {self}")

    def __str__(self) -> str:
        """The pointer, with any character escaped that a terminal might obey."""
        return "#" + "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in self.pointer)


class Document:
    def __init__(self, schema: Any) -> None:
        declared = str(schema.get("$schema", "")) if isinstance(schema, dict) else ""
        self.draft = next((draft for name, draft in DRAFTS.items() if name in declared), None)
        self.root = self._place(schema, "", "")
        if "draft-03" in declared:
            raise self.child(self.root, "$schema").error("draft 3 is not supported")

    def child(self, place: Place, key: str | int) -> Place:
        return self._place(place.value[key], place.pointer + pointer_step(key), place.base)

    def resolve(self, reference: Place) -> Place:
        uri, fragment = urldefrag(_join(reference.base, reference.value))
        fragment = unquote(fragment)
        if fragment and not fragment.startswith("/"):
            uri, fragment = f"{uri}#{fragment}", ""
        place = self.root if uri == self.root.base else self._named.get(uri)
        if place is None:
            problem = (
                "names no anchor in this schema" if "#" in uri else "is remote, and remote schemas are not fetched"
            )
            raise reference.error(f"$ref {reference.value!r} {problem}")
        for step in fragment.split("/")[1:]:
            key: Any = step.replace("~1", "/").replace("~0", "~")
            if isinstance(place.value, list) and re.fullmatch("[0-9]{1,9}", key) and int(key) < len(place.value):
                key = int(key)
            elif not isinstance(place.value, dict) or key not in place.value:
                raise reference.error(f"$ref {reference.value!r} points to nothing")
            place = self.child(place, key)
        return place

    def _id_of(self, value: Any) -> str:
        if not isinstance(value, dict) or ("$ref" in value and (self.draft or 2020) < 2019):
            return ""
        name = value.get("id" if self.draft == 4 else "$id")
        return name if isinstance(name, str) else ""

    def _place(self, value: Any, pointer: str, base: str) -> Place:
        name = self._id_of(value)
        return Place(value, pointer, urldefrag(_join(base, name)).url if name else base)

    @functools.cached_property
    def _named(self) -> dict[str, Place]:
        """Every subschema that has an `$id` or an anchor, by URI."""
        named: dict[str, Place] = {}
        places = [self.root]
        for place in places:
            if isinstance(place.value, list):
                places += (self.child(place, index) for index in range(len(place.value)))
            if not isinstance(place.value, dict):
                continue
            uri, fragment = urldefrag(self._id_of(place.value))
            if uri:
                named.setdefault(place.base, place)
            for anchor in filter(None, (fragment, place.value.get("$anchor"), place.value.get("$dynamicAnchor"))):
                named.setdefault(f"{place.base}#{anchor}", place)
            for keyword in place.value:
                inner = self.child(place, keyword)
                if keyword in MAPS_OF_SCHEMAS and isinstance(inner.value, dict):
                    places += (self.child(inner, key) for key in inner.value)
                elif keyword not in HOLDS_DATA:
                    places.append(inner)
        return named


def pointer_step(key: str | int) -> str:
    return "/" + str(key).replace("~", "~0").replace("/", "~1")


def _join(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)  # urljoin mishandles "urn:"
