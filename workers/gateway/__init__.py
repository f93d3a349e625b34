"""`gateway`: takes messages over WebSocket and from an MQTT broker."""
