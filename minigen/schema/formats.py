"""The string formats that JSON Schema defines, as regular expressions (RFCs 3339, 1123, 5321, 3986, 6570, 6901).

Each format has two. Every text that the first matches is valid, so it is what gets generated. Every valid text
matches the second, so only what lies outside that counts as "not this format".
"""

_DAY_28 = "(0[1-9]|1[0-9]|2[0-8])"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
DATE = (
    rf"({_YEAR}-((0[1-9]|1[0-2])-{_DAY_28}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
)
CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{CLOCK}:[0-5]\d(\.\d{{1,40}})?(Z|[+-]{CLOCK})"
_N = r"\d{1,40}"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DURATION = f"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?|{_HOURS}|{_N}W)"

_ALNUM, _HEX = "[A-Za-z0-9]", "[0-9A-Fa-f]"
_LABEL = f"{_ALNUM}([A-Za-z0-9-]{{0,61}}{_ALNUM})?"
_HOSTNAME = rf"(?!(.*\.)?[^.][^.]--)(?=.{{1,253}}\Z){_LABEL}(\.{_LABEL})*"  # "xn--" would promise Punycode


def email(letters: str) -> str:
    """`letters` are those of a name. A domain's are any outside ASCII if a name's are, since IDNA is not checked."""
    atom = f"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{letters}-]+"
    foreign = r"\xa1-\U0010ffff" if letters else ""
    letter, alnum = f"[A-Za-z{foreign}]", f"[A-Za-z0-9{foreign}]"
    return rf"{atom}(\.{atom})*@({alnum}+(-+{alnum}+)*\.)+{letter}{alnum}*(-+{alnum}+)*"


_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_TWO = f"({_GROUP}:{_GROUP}|{IPV4})"
# "::" stands for one group or more, so the more groups follow it, the fewer may come before.
_AFTER_GAP = ["", _GROUP, *(f"({_GROUP}:){{{count}}}{_LAST_TWO}" for count in range(6))]
_BEFORE_GAP = [*(f"(({_GROUP}:){{0,{count}}}{_GROUP})?" for count in range(6, -1, -1)), ""]
IPV6 = "(" + "|".join([f"({_GROUP}:){{6}}{_LAST_TWO}", *map("::".join, zip(_BEFORE_GAP, _AFTER_GAP))]) + ")"


def _uri(relative: bool, letters: str = "") -> str:
    def run(more: str) -> str:
        return f"([A-Za-z0-9._~!$&'()*+,;={letters}{more}-]|%{_HEX}{_HEX})"

    path = f"(/{run(':@/')}*)?"
    authority = rf"//({run(':')}*@)?(\[{IPV6}\]|{run('')}*)(:\d{{0,5}})?{path}"
    common = f"{authority}|/({run(':@')}+{path})?|"
    start = f"[A-Za-z][A-Za-z0-9+.-]*:({common}|{run(':@')}+{path})"
    if relative:
        start = f"({start}|{common}|{run('@')}+{path})"
    return rf"{start}(\?{run(':@/?')}*)?(#{run(':@/?')}*)?"


_IRI_LETTERS = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd"
_VARIABLE = r"\w+(\.\w+)*(:[1-9]\d{0,3}|\*)?"
_TEMPLATE = rf"([!#$&(-;=?-\[\]_a-z~{_IRI_LETTERS}]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
_POINTER = "(/([^~/]|~[01])*)*"
# Regular expressions are not a regular language. This subset has one level of groups and the usual ranges.
_ESCAPE = r"\\[][(){}.*+?^$|\\/dswDSW]"
_SINGLE = rf"([^][(){{}}*+?^$|\\]|{_ESCAPE}|\[\^?(a-[fz]|A-[FZ]|[01]-9|[\w .,:/@+]|{_ESCAPE})+-?\])"
_TIMES = r"([*+?]|\{\d\d?,?\})?"
_REGEX = rf"([$^|]|({_SINGLE}|\((\?:)?(\||{_SINGLE}{_TIMES})*\)){_TIMES})*"

_LOOSE_DATE, _LOOSE_TIME = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d.*"
FORMATS = {
    "date": (DATE, _LOOSE_DATE),
    "time": (_TIME, _LOOSE_TIME),
    "date-time": (f"{DATE}T{_TIME}", f"{_LOOSE_DATE}.{_LOOSE_TIME}"),
    "duration": (_DURATION, "[+-]?[Pp].*"),
    "email": (email(""), ".*@.*"),
    "idn-email": (email(_IRI_LETTERS), ".*@.*"),
    "hostname": (_HOSTNAME, "[^ :/@]+"),
    "idn-hostname": (_HOSTNAME, "[^ :/@]+"),
    "ipv4": (IPV4, r"\d+(\.\d+){3}"),
    "ipv6": (IPV6, ".*:.*:.*"),
    "uuid": (f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", ".{8}(-.{4}){3}-.{12,}"),
    "uri": (_uri(False), ".+:.*"),
    "uri-reference": (_uri(True), "[^ ]*"),
    "iri": (_uri(False, _IRI_LETTERS), ".+:.*"),
    "iri-reference": (_uri(True, _IRI_LETTERS), "[^ ]*"),
    "uri-template": (_TEMPLATE, ".*"),
    "json-pointer": (_POINTER, _POINTER),
    "relative-json-pointer": (rf"(0|[1-9]\d?)(#|{_POINTER})", r"\d.*"),
    "regex": (_REGEX, ".*"),
}
