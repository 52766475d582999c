"""The texts that Pydantic reads as Python's types, as patterns. They hold all that it writes, and the usual variants.

Whether a foreign host name is valid depends on IDNA's tables, so any is let through, and left to Pydantic's own check.
"""

import re

from minigen.schema.formats import CLOCK, DATE, IPV4, IPV6, email
from minigen.schema.numbers import MAX_DIGITS

# An address neither starts with a mark, such as an accent, nor ends with a digit.
EMAIL = r"^(?!\p{M}|.*[0-9]$)" + email(r"\p{L}\p{M}\p{Nd}") + "$"

# A duration has at least one part, and only its last may have a fraction. The counts keep it within `timedelta.max`.
_YEARS = r"([01]?\d{1,6}|2[0-6]\d{5}|27[0-3]\d{4})"
_FRACTION = rf"(\.\d{{1,{MAX_DIGITS}}})?"
_DAYS = rf"({_YEARS}{_FRACTION}Y)?(\d{{1,6}}{_FRACTION}M)?(\d{{1,6}}{_FRACTION}W)?(\d{{1,8}}{_FRACTION}D)?"
_HOURS = rf"(\d{{1,6}}{_FRACTION}H)?(\d{{1,7}}{_FRACTION}M)?(\d{{1,8}}{_FRACTION}S)?"
TIMEDELTA = rf"^(?=.*[YMWDHS]$)(?!.*\.\d+[A-Z].)[-+]?P{_DAYS}(T{_HOURS})?$"

_LABEL = r"[-\w\xa1-\U0010ffff]"
_NAME = rf"({_LABEL}+\.)*(?!0[xX])\d*[-A-Za-z_\xa1-\U0010ffff]{_LABEL}*\.?"  # one that ends in a number is an address
_PORT = r"(\d{1,4}|[0-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_USER = r"([-\w.~!$&'()*+,;=:%]+@)?"
_ANYTHING = r"[^\x00-\x1f]*"  # the parser escapes what it must


def url(schemes: list[str] | None, needs_host: bool | None) -> str:
    """A web address always has a host. `file:///tmp` and `mailto:ada@example.org` have none."""
    scheme = f"(?i:{'|'.join(map(re.escape, schemes))})" if schemes else "[A-Za-z][-A-Za-z0-9+.]*"
    port_and_path = f"(:{_PORT})?([/?#]{_ANYTHING})?"
    with_host = rf"(?!(?i:file)://[^/]*[:@]){scheme}://{_USER}({_NAME}|{IPV4}|\[{IPV6}\]){port_and_path}"
    opaque_host = rf"(?!(?i:https?|wss?|ftp|file):){scheme}://{_USER}[-\w.~%]+{port_and_path}"
    no_host = rf"(?!(?i:https?|wss?|ftp):){scheme}:(?![/\\]{{2}}[^/]){_ANYTHING}"
    return f"^({with_host}|{opaque_host}{'' if needs_host else '|' + no_host})$"


def time(zone_constraint: str | int | None) -> str:
    """The constraint is Pydantic's: "naive", "aware", an offset, or None if a zone may be there or not."""
    local, zone = rf"{CLOCK}(:[0-5]\d{_FRACTION})?", r"([Zz]|[-+]([01]\d|2[0-3]):?[0-5]\d)"
    if zone_constraint is None:
        return f"{local}{zone}?"
    return local if zone_constraint == "naive" else local + zone


def datetime(zone_constraint: str | int | None, is_strict: bool | None) -> str:
    """A date alone stands for its midnight. Without that form, the mask would make the model invent a time."""
    needs_time = is_strict or zone_constraint not in (None, "naive")
    return f"^{DATE}([Tt ]{time(zone_constraint)}){'' if needs_time else '?'}$"


def decimal(max_digits: int | None, max_places: int | None) -> str | None:
    """For a number's text. Zeros at the end of a fraction do not count, so 250, 2.550 and 2.5E+2 have three digits."""
    if max_digits is None and max_places is None:
        return None
    digits = min(2 * MAX_DIGITS if max_digits is None else max_digits, 2 * MAX_DIGITS)
    places = min(digits if max_places is None else max_places, MAX_DIGITS)
    whole_digits = min(digits - (max_places or 0), MAX_DIGITS)

    def fraction(count: int) -> str:
        return rf"(\.\d{{0,{count}}}0*)?"

    # Pydantic counts the digit of a plain 0, so where no whole digit is allowed, zero needs a short fraction.
    options = [f"0{fraction(places)}" if whole_digits > 0 else rf"0\.(\d{{0,{places - 1}}}[1-9]0*|0{{1,{places}}})"]
    first_digit = r"\d" if whole_digits > 0 else "[1-9]"
    for power in range(-places, whole_digits):  # of the first digit
        own_places = min(places, digits - max(power + 1, 0))
        sign = "-" if power < 0 else r"\+?"
        options.append(rf"{first_digit}{fraction(own_places + power)}[eE]{sign}0?{abs(power)}")
        if power >= 0:
            options.append(rf"[1-9]\d{{{power}}}{fraction(own_places)}")
    return f"^-?({'|'.join(options)})$"
