"""Why a delivery failed. The values are stable: scripts filter on them."""

from enum import StrEnum


class Cause(StrEnum):
    title_text: str
    remedy: str

    def __new__(cls, value: str, title_text: str = "", remedy: str = "") -> "Cause":
        member = str.__new__(cls, value)
        member._value_ = value
        member.title_text = title_text
        member.remedy = remedy
        return member

    HTTP_5XX = (
        "http_5xx",
        "Server error",
        "The receiver had an error of its own. Check its logs, and replay once it is healthy.",
    )
    HTTP_4XX = (
        "http_4xx",
        "Not accepted",
        "The receiver does not take POST requests at this path. Check the channel's URL.",
    )
    REDIRECT = (
        "redirect",
        "Redirected",
        "Redirects are not followed. Set the channel's URL to the final address.",
    )
    REJECTED = (
        "rejected",
        "Rejected",
        "The receiver refused the content. Read its reply: a replay sends the same content.",
    )
    UNAUTHORIZED = (
        "unauthorized",
        "Unauthorized",
        "The receiver refused our credentials. Check the channel's headers and signing secret.",
    )
    RATE_LIMITED = (
        "rate_limited",
        "Rate limited",
        "The receiver asked us to slow down. Give the channel a send rate, then replay.",
    )
    GONE = (
        "gone",
        "Gone",
        "The receiver said that this address is gone for good, so the channel was deactivated. "
        "Give it a new URL, activate it, and replay.",
    )
    TIMEOUT = (
        "timeout",
        "Timed out",
        "The receiver did not answer in time. It should reply first and do its work afterwards.",
    )
    DNS = (
        "dns",
        "Host not found",
        "The host name does not resolve. Check its spelling and its DNS records.",
    )
    TLS = (
        "tls",
        "TLS failure",
        "The secure connection failed. Check that the certificate is valid for this host, has "
        "not expired, and is served with its chain.",
    )
    CONNECTION_REFUSED = (
        "connection_refused",
        "Connection refused",
        "Nothing listens at that host and port. Start the receiver, or correct the URL.",
    )
    CONNECTION_ERROR = (
        "connection_error",
        "Connection failed",
        "The connection broke, or the answer was not HTTP. Check proxies, firewalls and the port.",
    )
    BLOCKED_ADDRESS = (
        "blocked_address",
        "Private address",
        "The host resolves to a private or reserved address. Use a public one, or have the "
        "operator add its network to RESTANTE_ALLOWED_NETWORKS.",
    )
    CHANNEL_INACTIVE = (
        "channel_inactive",
        "Channel inactive",
        "The channel was switched off or deleted. Activate it, then replay.",
    )
    EXPIRED = (
        "expired",
        "Expired",
        "The message's expires_at passed before it was sent. Bulk replay skips it; replay it "
        "singly if it is still wanted.",
    )
    BAD_RECIPIENT = (
        "bad_recipient",
        "Bad recipient",
        "The recipient cannot be reached. If a number only lacks a country code, give the "
        "channel a region, then replay.",
    )
    OPTED_OUT = (
        "opted_out",
        "Opted out",
        "The recipient asked for no more messages, so no fallback is sent either. Dismiss it.",
    )
    PROVIDER_RECEIPT = (
        "provider_receipt",
        "Not delivered",
        "The provider accepted it, then reported that it did not arrive. A replay sends it anew.",
    )
    OUTCOME_UNKNOWN = (
        "outcome_unknown",
        "Outcome unknown",
        "It may have been sent, and the provider would not drop a second one. A receipt may yet "
        "settle it. Look in the provider's log before you replay it.",
    )
    RECOVERY_HARD_ERROR = (
        "recovery_hard_error",
        "Failed after a crash",
        "A worker stopped while sending it, and the resubmit failed. It keeps its client "
        "reference, so the provider drops a replay if the first one went out.",
    )
    DEFERRED = (
        "deferred",
        "Deferred",
        "The mail server kept asking us to try later. Read its reply, then replay.",
    )
    HALTED = (
        "halted",
        "Halted by a rule",
        "One of the channel's block rules matches it. Lift the rule, then replay.",
    )
    CANCELLED = (
        "cancelled",
        "Cancelled",
        "Someone cancelled it before it was sent. Replay it if it is wanted after all.",
    )
    INTERNAL_ERROR = (
        "internal_error",
        "Internal error",
        "Restante itself failed on this delivery. The worker's log has the details.",
    )


# What a try can fail with while the channel, and not the message, is at fault.
OUTAGE_CAUSES = frozenset(
    {
        Cause.HTTP_5XX,
        Cause.HTTP_4XX,
        Cause.REDIRECT,
        Cause.UNAUTHORIZED,
        Cause.RATE_LIMITED,
        Cause.TIMEOUT,
        Cause.DNS,
        Cause.TLS,
        Cause.CONNECTION_REFUSED,
        Cause.CONNECTION_ERROR,
        Cause.BLOCKED_ADDRESS,
        Cause.DEFERRED,
    }
)
