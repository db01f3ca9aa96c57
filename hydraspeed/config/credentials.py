"""Finds keys and passwords by their form, and by the names that they stand under."""

import re
from collections.abc import Callable, Iterator
from enum import IntEnum
from itertools import groupby, pairwise
from typing import Any, NamedTuple

HIDDEN = "<hidden>"


class Secrecy(IntEnum):
    NONE = 0
    # It is hidden, but may as well be a setting, so a run does not resume with another.
    POSSIBLE = 1
    # It only opens a door, so it may be rotated while a run goes on.
    CERTAIN = 2


_CREDENTIAL_NAME = re.compile(
    r"((api|access|private|secret|account|license|subscription)_?key(_id)?|secret|passw(or)?d|passphrase"
    r"|credentials?|authorization|cookies?|(^|_)(hf|hub|api|auth|access|bearer|refresh|session)_?token)$"
)
_PASSWORD_OR_NOT = re.compile(r"(^|_)(pass|pwd?|pin|creds|auth|sig|signature)$")
_KEY_OR_NOT = re.compile(r"(^|_)(keys?|pat|jwt)$")
_SPECIAL_TOKEN = re.compile(r"(^|_)(pad|padding|eos|bos|unk|sep|cls|mask|blank|start|end|stop)_token$")
# Such as <|im_end|>, [MASK], __unk__ and blank.
_VOCABULARY = re.compile(r"[<\[].*[>\]]|.{0,7}|[\W_]*[^\W\d_]{1,12}[\W_]*", re.DOTALL)
_NAMES_AN_ID = re.compile(r"^wandb\.|(revision|commit|sha\d*|md5|hash|checksum|digest|fingerprint)$")
# In a shell line, a query, a connection string, a header or JSON.
_LABEL = re.compile(r"""(?<![\w-])(?:--([\w-]+) +|([\w-]+)\\?["']?(?:=|: *(?!//)))\\?""")
_VALUE = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|([^\s'"&;,(){}\[\]\\]+)""")
_CERTAIN = [
    re.compile(each)
    for each in (
        r"://[^\s/:@]*:(?!\d+/)(?P<PASSWORD>(?:[^\s'\"@/]++|[^\s'\"@]{1,128})(?:@[^\s'\"@/]*)*)@",
        r"(?i)\b(?:authorization|cookie)[\"']?: *[\"']?(?P<AUTHORIZATION>[^'\"\n,\]}]+)",
        r"\b(?:[Bb]earer +|Basic +(?![A-Za-z][a-z]*\b(?![-_+/=~])))(?P<TOKEN>[\w.~+/=-]{6,})",
        r"\bwandb login (?:--\w+ )*(?P<WANDB_API_KEY>\w[\w-]*)",
        r"\bcurl\b.{0,500} (?:-u|--user) *[\"']?[^\s:]+:(?P<PASSWORD>[^\s'\"]+)",
        r"\b(?:login|sshpass|mysql)\b.{0,500} -p *[\"']?(?P<PASSWORD>[^\s'\"]+)",
        r"(?s)(?P<PRIVATE_KEY>-----BEGIN [A-Z ]*PRIVATE KEY-----.*)",
        # The prefixes that issuers put on their keys so that scanners can find them.
        r"(?<![\w-])(?P<TOKEN>(?:hf_|gh[pousr]_|AKIA|ASIA)[A-Za-z0-9]{16,}"
        r"|(?:sk-|github_pat_|glpat-|xox[a-z]-|AIza|wandb_v1_)[\w-]{16,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
    )
]
_URL = re.compile(r"://[^\s'\"]+")
_URL_USER = re.compile(r"^://(?P<URL_USER>[^/]+)@")
_QUERY = re.compile(r"[?&#;](?:([\w.%-]+)=)?+(?!(?:true|false)\b)([^&#;\]},]{4,})")
_LOGIN = re.compile(r"(?<![\w/.:-])[\w.-]+:(?P<PASSWORD>[^\s'\"/:@]{4,})@(?!sha256:)\w")
_BASE64 = re.compile(r"(?=.*[A-Z])(?=.*[a-z])[A-Za-z0-9+][A-Za-z0-9+/]{31,}")
_SOME_KEY = "Key-0123456789"
_LONG_WORD = re.compile(r"[A-Za-z0-9]{20,}")


class Span(NamedTuple):
    start: int
    end: int
    # The environment variable that a printed command takes it from.
    variable: str


def secrecy_of(name: str, value: Any) -> Secrecy:
    """Of a whole value, by the name of its key, variable, flag or header."""
    if type(value) not in (str, int) or (type(value) is int and abs(value) < 1000) or value == "":
        return Secrecy.NONE
    name, text = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower(), str(value)
    if _CREDENTIAL_NAME.search(name):
        return Secrecy.CERTAIN
    if text.startswith(("/", "~", "./")):
        return Secrecy.NONE
    is_token = name.endswith("token") and not (_SPECIAL_TOKEN.search(name) or _VOCABULARY.fullmatch(text))
    if is_token or (_PASSWORD_OR_NOT.search(name) and len(text) > 3):
        return Secrecy.CERTAIN if len(text) >= 16 else Secrecy.POSSIBLE
    # As `text_key=sentence1` is not.
    if _KEY_OR_NOT.search(name) and len(text) >= 8 and not re.fullmatch(r"[a-z_.]+\d{0,2}", text):
        return Secrecy.POSSIBLE
    return Secrecy.NONE


def find(text: str, least: Secrecy, name: str = "") -> Iterator[Span]:
    """The credentials inside a text, which is the value of `name`."""
    for span in _candidates(text, least, name):
        # One that begins with $ only says where the secret is.
        if not text.startswith(("$", HIDDEN[:-1]), span.start):
            yield span


def mask(text: str, spans: list[Span], stand_in: Callable[[str], str] = lambda variable: HIDDEN) -> str:
    parts, position = [], 0
    for start, end, variable in sorted(spans, key=lambda span: (span.start, -span.end)):
        if start >= position:
            parts += [text[position:start], stand_in(variable)]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def _candidates(text: str, least: Secrecy, name: str) -> Iterator[Span]:
    for match in _LABEL.finditer(text):
        label = match[1] or match[2]
        if secrecy_of(label, _SOME_KEY) and (found := _VALUE.match(text, match.end())):
            value = found[group := found.lastindex or 0]
            if secrecy_of(label, int(value) if re.fullmatch(r"\d{1,3}", value) else value) >= least:
                yield Span(*found.span(group), label.replace("-", "_").upper())
    for pattern in _CERTAIN:
        yield from map(_span_of, pattern.finditer(text))
    if least == Secrecy.CERTAIN:
        return
    yield from map(_span_of, _LOGIN.finditer(text))
    for url in _URL.finditer(text):
        yield from (_span_of(match, url.start()) for match in _URL_USER.finditer(url[0]))
        for match in _QUERY.finditer(text, *url.span()):
            yield Span(*match.span(2), re.sub(r"\W", "_", f"URL_{match[1] or 'query'}").upper())
    for word in re.finditer(r"[^\s='\"]{20,}", text):
        if _NAMES_AN_ID.search(name.lower()):
            return
        if _BASE64.fullmatch(word[0]) and _is_random(word[0]):
            yield Span(*word.span(), "TOKEN")
        elif "/" not in word[0] or "://" in word[0]:  # A local path may well have a checksum in it.
            for match in _LONG_WORD.finditer(text, *word.span()):
                if _is_random(match[0]):
                    yield Span(*match.span(), "TOKEN")


def _span_of(match: re.Match[str], offset: int = 0) -> Span:
    [variable] = match.groupdict()
    return Span(offset + match.start(variable), offset + match.end(variable), variable)


def _is_random(word: str) -> bool:
    """Unlike a name such as Qwen2VLForConditionalGeneration."""
    numbers = sum(is_digit for is_digit, _ in groupby(word, str.isdigit))
    changes_of_case = sum(one.isupper() != other.isupper() for one, other in pairwise(word))
    return numbers >= 3 or changes_of_case > 0.45 * len(word)
