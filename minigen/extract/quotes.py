"""Finding a string in a text, although the model has changed its case or punctuation, or left out markup."""

import html
import os
import re
import unicodedata
from collections.abc import Callable, Iterator

from minigen.extract.amounts import Mention
from minigen.extract.chunks import Span

# A character, an HTML entity, or markup that has letters of its own: a tag, or the address of a Markdown link.
UNIT = re.compile(r"(?P<markup></?[a-z]+(?: [^<>@]*)?/?>|(?<=\])\([^\s()]+\))|&#?\w+;|.", re.DOTALL)
ACCENTS = re.compile("[\u0300-\u036f]")
INSIDE_A_NUMBER = re.compile(r"(?<=\d[.,．，])\d|(?<=\d)[.,．，]\d")
NO_SPACES = re.compile("[\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7af]")  # in Thai, Chinese, Japanese and so on
JOINED_BEFORE, JOINED_AFTER = re.compile(r"(?<=[^\W\d]-)"), re.compile(r"-[^\W\d]")
NEGATED = re.compile(r"(?i)(?<=non-)|(?<=anti-)|(?<=\bex-)|(?<=\bun-)")


class QuoteFinder:
    def __init__(self, text: str, chunk: Span, numbers: Callable[[], list[Mention]]) -> None:
        self.text, self.chunk, self.numbers = text, chunk, numbers
        letters = list(_letters(text, chunk))
        self.letters, self.origins = "".join(letter for letter, _ in letters), [span for _, span in letters]

    def find(self, written: str) -> list[Span]:
        """The places that have these very characters, or else the same letters and digits. None is part of a word."""
        exact = re.compile(f"(?={re.escape(written)})").finditer(self.text, *self.chunk) if written.strip() else ()
        spans = [(found.start(), found.start() + len(written)) for found in exact]
        return list(filter(self._is_whole, spans)) or list(filter(self._is_whole, self._same_letters(written)))

    def _same_letters(self, written: str) -> Iterator[Span]:
        wanted = "".join(letter for letter, _ in _letters(written, (0, len(written))))
        [(opening, closing)] = re.findall(r"^\s*(\W*).*?(\W*?)\s*\Z", written, re.DOTALL)
        for found in re.finditer(f"(?={re.escape(wanted)})", self.letters) if wanted else ():
            start, end = self.origins[found.start()][0], self.origins[found.start() + len(wanted) - 1][1]
            while ACCENTS.match(self.text, end):
                end += 1
            quote = self.text[start:end]
            # "papa" is not "papá". But capitals often go without their accents, as Αθήνα does in ΑΘΗΝΑ.
            if _accents(quote) == _accents(written) or quote.isupper() or written.isupper():
                start -= len(opening) if self.text.endswith(opening, 0, start) else 0
                yield start, end + len(os.path.commonprefix([closing, self.text[end : end + len(closing)]]))

    def _is_whole(self, span: Span) -> bool:
        """ "Paris" stands in "Paris-based", but "gluten" is only a part of "gluten-free", and "EU" of "non-EU"."""
        start, end = span
        is_joined = JOINED_BEFORE.match(self.text, start) or JOINED_AFTER.match(self.text, end)
        if (is_joined and self.text[start:end].islower()) or NEGATED.match(self.text, start):
            return False
        return not any(map(self._is_inside_word, span))

    def _is_inside_word(self, index: int) -> bool:
        if not 0 < index < len(self.text):
            return False
        before, after = (unicodedata.category(letter) for letter in self.text[index - 1 : index + 1])
        if after[0] == "M" or before == after == "Nd":
            return True
        if before[0] in "LM" and after[0] == "L":  # a capital may start a word that lost its space
            return (before, after) != ("Ll", "Lu") and not NO_SPACES.search(self.text, index - 1, index + 1)
        # The cells of a CSV row are numbers of their own.
        return bool(INSIDE_A_NUMBER.match(self.text, index)) and not any(index in each.span for each in self.numbers())


def _letters(text: str, within: Span) -> Iterator[tuple[str, Span]]:
    """The letters, digits and symbols, as capitals without accents, each with the place that it came from."""
    for unit in UNIT.finditer(text, *within):
        plain = "" if unit["markup"] else unicodedata.normalize("NFKD", html.unescape(unit[0]))
        for letter in ACCENTS.sub("", plain.upper()):
            is_markup = unicodedata.category(letter)[0] in "PZC" or letter in "`>|~ʼ−"
            if not is_markup or (letter in ".," and INSIDE_A_NUMBER.match(text, unit.start())):
                yield letter, unit.span()


def _accents(text: str) -> list[str]:
    return ACCENTS.findall(unicodedata.normalize("NFD", html.unescape(text)))
