"""Takes messages from an MQTT broker, and acknowledges each only once it is committed."""

import queue
import ssl
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import structlog
from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion

from app.errors import SetupError
from app.services import keys, streaming
from workers.lifetime import start_thread

log = structlog.get_logger()

# The answer to a message on `topic` goes to REPLIES + `topic`.
REPLIES = "restante/replies/"
# Refusals that are about the message itself. Any other may pass, so the message waits.
_FINAL = (400, 409, 413, 422)


def connect(url: str, client_id: str = "") -> mqtt.Client:
    """With a client id, the broker keeps the session, and its messages, while we are away."""
    try:
        parts = urlsplit(url)
        port = parts.port or {"mqtt": 1883, "mqtts": 8883}[parts.scheme]
        client = mqtt.Client(
            CallbackAPIVersion.VERSION2, client_id, clean_session=not client_id, manual_ack=True
        )
        if parts.username:
            client.username_pw_set(unquote(parts.username), unquote(parts.password or ""))
        if parts.scheme == "mqtts":
            client.tls_set_context(ssl.create_default_context())
        client.reconnect_delay_set(1, 10)
        client.connect(parts.hostname or "", port)
    except (KeyError, ValueError):
        raise SetupError("That is not an MQTT URL. Write it as mqtt://host:1883.") from None
    except OSError as error:
        place = f"{parts.hostname}:{port}"
        raise SetupError(f"Cannot reach the MQTT broker at {place}: {error}. Start it.") from None
    return client


class Subscriber:
    """`tokens` has the API key that each topic filter sends with."""

    def __init__(self, url: str, client_id: str, tokens: Mapping[str, str]) -> None:
        for topic, token in tokens.items():
            if keys.sender_of(*keys.authenticate(token, None)).sealed_signing_secret:
                raise SetupError(f"The source for {topic} requires signatures, which MQTT lacks.")
        self._tokens, self._stopped = tokens, threading.Event()
        # The broker sends only so many unacknowledged messages, which bounds this.
        self._inbox: queue.SimpleQueue[mqtt.MQTTMessage | None] = queue.SimpleQueue()
        self._client = connect(url, client_id)
        self._client.on_connect = self._subscribe
        self._client.on_subscribe = lambda *_: log.info("mqtt_subscribed")
        self._client.on_message = lambda _client, _data, message: self._inbox.put(message)
        self._client.loop_start()
        self._thread = start_thread("mqtt", self._run)

    def stop(self) -> None:
        self._stopped.set()
        self._inbox.put(None)
        self._thread.join()
        self._client.disconnect()
        self._client.loop_stop()

    def _subscribe(self, client: mqtt.Client, _data: Any, _flags: Any, result: Any, _: Any) -> None:
        if result.is_failure:
            log.error("mqtt_refused", reason=str(result))
        else:
            client.subscribe([(topic, 1) for topic in self._tokens])

    def _run(self) -> None:
        while (message := self._inbox.get()) is not None and not self._stopped.is_set():
            if self._take(message):
                self._client.ack(message.mid, message.qos)

    def _take(self, message: mqtt.MQTTMessage) -> bool:
        """False if we were stopped first. The broker then sends it again."""
        matching = (
            it for topic, it in self._tokens.items() if mqtt.topic_matches_sub(topic, message.topic)
        )
        token = next(matching, None)
        # A retained message comes again with every subscription.
        if token is None or message.retain or message.topic.startswith(REPLIES):
            return True
        while True:
            try:
                reply = streaming.answer(token, None, bytes(message.payload), "mqtt")
            except Exception:
                log.exception("mqtt_message_failed", topic=message.topic)
                reply = {"status": 500, "error": {"code": "internal_error"}}
            if "error" in reply:
                log.warning("mqtt_message_refused", topic=message.topic, **reply["error"])
            if reply["status"] == 202 or reply["status"] in _FINAL:
                self._client.publish(REPLIES + message.topic, msgspec.json.encode(reply))
                return True
            if self._stopped.wait(reply["error"].get("retry_after", 5)):
                return False
