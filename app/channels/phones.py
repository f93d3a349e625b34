"""What the kinds that send to a phone have in common."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
import phonenumbers
from msgspec import Meta

from app.causes import Cause
from app.channels.contract import Adapter, Outgoing, Unsendable
from app.channels.http import Reply
from app.channels.outcome import Outcome, Verdict
from app.errors import Invalid
from app.validation import Input, Label

_PLUS = re.compile(r"[\s(\u200e\u200f\u202a-\u202e]*(?:tel:)?[+\uff0b](.*)", re.IGNORECASE)
# Letters would be read as the digits that they share a key with.
_DIALLABLE = re.compile(r"[\d\s().\-/\u2010-\u2015\u200e\u200f\u202a-\u202e]+")
_TRUNK_PREFIX = re.compile(r"\(0\)")

Credential = Annotated[str, Meta(pattern=r"\A[\x21-\x7e]+\Z", max_length=2000)]


def tidied(text: str) -> str:
    """E.164 if the number starts with +. Any other means nothing yet: that takes a region.

    Raises ValueError for what cannot be a phone number.
    """
    plus = _PLUS.fullmatch(text)
    digits = plus[1] if plus else text
    if not _DIALLABLE.fullmatch(digits) or sum(map(str.isdigit, digits)) < 5:
        raise ValueError(text)
    if not plus:
        return text
    if number := _read("+" + _TRUNK_PREFIX.sub("", digits), None):
        return number
    raise ValueError(text)


def e164(text: str, region: str | None) -> str | None:
    """The number as +4915112345678, or None if its country is not certain."""
    text = tidied(text)
    if text.startswith("+"):
        return text
    digits = phonenumbers.normalize_digits_only(_TRUNK_PREFIX.sub("", text))
    as_dialled = _read(text, region) if region else None
    if digits.startswith("00"):  # Not every region's exit code is just 00.
        return as_dialled or _read(f"+{digits[2:]}", None)
    if region and digits[0] != "0" and phonenumbers.ndd_prefix_for_region(region, True) == "0":
        # With no trunk prefix it may be a country code that has lost its plus.
        abroad = _read(f"+{digits}", None)
        if abroad and phonenumbers.is_valid_number(phonenumbers.parse(abroad)):
            own_code = str(phonenumbers.country_code_for_region(region))
            return abroad if digits.startswith(own_code) else None
    return as_dialled


def _read(text: str, region: str | None) -> str | None:
    try:
        number = phonenumbers.parse(text, region)
    except phonenumbers.NumberParseException:
        return None
    # A number without its area code would mean someone else's. With a +, the provider can judge.
    incomplete = region and phonenumbers.is_possible_number_with_reason(number)
    if incomplete or not phonenumbers.is_possible_number(number):
        return None
    return phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.E164)


def not_a_number(field: str) -> Invalid:
    return Invalid(f"{field}: Expected a phone number such as +1 415 555 0100.", field=field)


class PhoneConfig(Input, kw_only=True):
    to: Annotated[
        Label | None,
        Meta(title="Default recipient", description="For messages that have no to.phone."),
    ] = None
    region: Annotated[
        Label | None,
        Meta(title="Region", description="Such as US or DE: for numbers without a country code."),
    ] = None

    def __post_init__(self) -> None:
        self.region = self.region and self.region.upper()
        if self.region and self.region not in phonenumbers.SUPPORTED_REGIONS:
            raise Invalid("config.region: Expected a code such as US.", field="config.region")
        if self.to:
            try:
                self.to = e164(self.to, self.region)
            except ValueError:
                self.to = None
            if self.to is None:
                raise not_a_number("config.to")


PhoneConfigT = TypeVar("PhoneConfigT", bound=PhoneConfig)


class PhoneAdapter(Adapter[PhoneConfigT]):
    address_field = "phone"

    def recipient(self, config: PhoneConfigT, message: Outgoing) -> str:
        given = (message.recipient or {}).get("phone") or config.to
        if not given:
            raise Unsendable(Cause.BAD_RECIPIENT, "There is no to.phone and no default recipient")
        try:
            number = e164(given, config.region)
        except ValueError:
            raise Unsendable(Cause.BAD_RECIPIENT, "to.phone is not a phone number") from None
        if number is None:
            problem = (
                f"to.phone has no +, and cannot be read for region {config.region or '(none)'}"
            )
            raise Unsendable(Cause.BAD_RECIPIENT, problem)
        return number

    def text(self, message: Outgoing, limit: int) -> str:
        """`limit` counts UTF-16 units, as the strictest providers do."""
        text = "\n".join(filter(None, (message.title, message.body))) or message.type
        units = text.encode("utf-16-le")
        if len(units) <= 2 * limit:
            return text
        return units[: 2 * (limit - 3)].decode("utf-16-le", errors="ignore") + "..."

    def accepted(self, reply: Reply, *id_path: str | int) -> Outcome:
        """It has been accepted even if the provider's id cannot be read."""
        id = dig(reply.json(), *id_path)
        usable = isinstance(id, str | int) and str(id).isprintable() and len(str(id)) <= 255
        outcome = Outcome(Verdict.SENT, status_code=reply.status, reply=reply.body)
        outcome.provider_message_id = str(id) if usable else None
        return outcome

    def refused(self, reply: Reply, cause: Cause | None = None, code: object = None) -> Outcome:
        """By the cause that the provider's own code gives, or else by the status."""
        by_status = {401: Cause.UNAUTHORIZED, 403: Cause.UNAUTHORIZED, 429: Cause.RATE_LIMITED}
        by_status |= dict.fromkeys((404, 405, 408, 409), Cause.HTTP_4XX)
        by_class = {3: Cause.REDIRECT, 4: Cause.REJECTED}
        known = cause is not None
        cause = cause or by_status.get(reply.status) or by_class.get(reply.status // 100)
        final = cause in (Cause.REJECTED, Cause.OPTED_OUT, Cause.BAD_RECIPIENT)
        outcome = reply.failure(Verdict.FAIL if final else Verdict.RETRY, cause or Cause.HTTP_5XX)
        # A server or proxy that failed, or is still at work on it, may have sent the message.
        outcome.maybe_accepted = not known and (reply.status == 409 or reply.status >= 500)
        outcome.opted_out = cause is Cause.OPTED_OUT
        if str(code).isdigit():
            outcome.error = f"{outcome.error}, provider's code {str(code)[:12]}"
        return outcome


def dig(value: Any, *path: str | int) -> Any:
    """A part of parsed JSON, or None where it is not as expected."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def json_body(**fields: Any) -> bytes:
    return msgspec.json.encode({name: value for name, value in fields.items() if value is not None})


def bearer_json(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
