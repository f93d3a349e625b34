"""Showing payloads and replies without the secrets in them."""

import re
from collections.abc import Iterable

import msgspec

REDACTED = "[redacted]"
PREVIEW_LENGTH = 300
# How much of a payload a preview is made from, so that a list never reads whole payloads.
PREVIEW_SOURCE_BYTES = 1500

# Matched against a name in lower case, with its words joined by underscores.
_SECRET_NAME = re.compile(
    r"pass_?(word|wd|phrase|code)|secret|token|credential|authorization|cookie|signature"
    r"|(api|access|private|signing|encryption|license|auth|account|master)_?key"
    r"|card_?number|session_?id|connection_?string"
    r"|(^|_)(pwd|pass|pin|otp|totp|cvv|cvc|ssn|jwt|auth|bearer|dsn|sig)($|_)"
)
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")

_TOKEN_SHAPES = re.compile(
    r"""
    -----BEGIN[A-Z ]{0,30}PRIVATE[ ]KEY-----[\s\S]*?(?:-----END[A-Z ]{0,30}KEY-----|\Z)
    | (?<![\w-])(?:
        eyJ[\w-]{5,}\.[\w-]{5,}(?:\.[\w-]*)?            # JSON Web Token
      | (?:[sr]k_(?:live|test)|whsec|rst|npm|hf|shpat)_[\w+/=-]{10,}
      | (?:gh[pousr]|github_pat)_\w{20,} | glpat-[\w-]{20,}
      | xox[a-z]-[\w-]{10,} | sk-[\w-]{20,} | SG\.[\w.-]{30,}
      | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{30,} | ya29\.[\w.-]{20,}
      | (?:bot)?\d{8,10}:[\w-]{35}                      # Telegram
    )
    | (?<=\b[Bb]earer[ ])[\w.~+/=-]{8,}
    | (?<=\bBasic[ ])(?=[a-z]*[A-Z0-9+/][a-z]*[A-Z0-9+/=])[A-Za-z0-9+/=]{8,}
    | (?<=://)[^\s/:@]{0,200}:[^\s/@]{1,200}(?=@)       # Credentials in a URL
    | (?<=hooks\.slack\.com/services/)[\w/]+
    """,
    re.VERBOSE | re.ASCII,
)
# A name that is given a value inside text: a query string, a log line, JSON within a string.
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,64})(?:=["']?|\\*["']\s{0,3}:\s{0,3}\\*["']?|: )""")
_ASSIGNED_VALUE = re.compile(
    r"""(?<=["'])(?:[^"'\\]|\\[^"'])*|(?:(?:Bearer|Basic) )?[^\s&,;"'}]*"""
)
_JSON_TOKEN = re.compile(r'"(?:[^"\\]+|\\.)*+"?|[{}\[\],:]|[^\s"{}\[\],:]+')
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), 127) if chr(code) not in "\t\n\r"}


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(_WORD_BREAK.sub("_", name).lower()))


def redact_text(text: str) -> str:
    text = _TOKEN_SHAPES.sub(REDACTED, text)
    parts, position = [], 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.start() >= position and is_secret_name(assignment[1]):
            value = _ASSIGNED_VALUE.match(text, assignment.end())
            if value and value[0]:
                parts += [text[position : value.start()], REDACTED]
                position = value.end()
    return "".join([*parts, text[position:]])


def redact_json(text: str, limit: int | None = None) -> str:
    """Compact JSON with its secrets replaced.

    It works token by token, so numbers keep their spelling and the text may be cut off anywhere.
    With a `limit`, it stops once it has more than that many characters.
    """
    parts: list[str] = []
    length, last_string = 0, ""
    hidden_depth = None  # How deep we are inside the value of a secret name.
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if hidden_depth is not None:
            hidden_depth += (token in "{[") - (token in "}]")
            hidden_depth = hidden_depth or None
            continue
        if token[0] == '"':
            last_string, token = _redact_string(token)
        elif token == ":" and is_secret_name(last_string):
            token, hidden_depth = f':"{REDACTED}"', 0
        parts.append(token)
        length += len(token)
        if limit is not None and length > limit:
            break
    return "".join(parts)


def _redact_string(token: str) -> tuple[str, str]:
    """A JSON string's value, and the token to show for it."""
    try:
        value = msgspec.json.decode(token, type=str)
    except msgspec.DecodeError:
        # Cut off. Its last word may be the start of a secret, too short to recognise.
        return "", redact_text(token.rpartition(" ")[0] or '"')
    redacted = redact_text(value)
    return value, token if redacted == value else msgspec.json.encode(redacted).decode()


def preview(data_prefix: bytes | None, text: str | None) -> str:
    """One short line: the start of a message's data or, failing that, of its text."""
    if data_prefix:
        shown = redact_json(data_prefix.decode(errors="ignore"), PREVIEW_LENGTH)
    else:
        shown = redact_text(text or "")
    cut = len(shown) > PREVIEW_LENGTH or len(data_prefix or b"") >= PREVIEW_SOURCE_BYTES
    return shown[:PREVIEW_LENGTH] + "…" if cut else shown


def reply_text(reply: bytes) -> str:
    """Any reply as redacted text, with bytes that are not text spelled as `\\xff`."""
    return redact_text(reply.decode(errors="backslashreplace")).translate(_CONTROLS)


def scrub(reply: bytes, secrets: Iterable[str]) -> bytes:
    """Remove a channel's own secrets from a reply, since receivers like to echo requests."""
    for secret in secrets:
        # "Bearer abc" may come back as just "abc". Very short values would match by chance.
        for part in (secret, secret.rpartition(" ")[2]):
            if len(part) >= 6:
                reply = reply.replace(part.encode(), REDACTED.encode())
    return reply
