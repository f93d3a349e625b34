"""A webhook receiver that costs next to nothing, so that the sender is what gets measured.

POST /<milliseconds>/... answers 200 after that long. GET /report tells what came, and resets.
"""

import asyncio
import json
import re
import sys
import time

import uvloop

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_ID = re.compile(rb"webhook-id: *(\w+)", re.IGNORECASE)

ids: list[bytes] = []
first_arrival: list[float] = []


def _response(body: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


_OK = _response(b"ok")


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.buffer = transport, b""

    def data_received(self, data):
        self.buffer += data
        head, complete, body = self.buffer.partition(b"\r\n\r\n")
        if head.startswith(b"GET"):
            self.report()
        elif complete and len(body) >= int(_LENGTH.search(head)[1]):
            self.buffer = b""
            if not ids:
                first_arrival.append(time.time())
            ids.append(_ID.search(head)[1])
            if delay := int(head.split(b"/", 2)[1]):
                asyncio.get_running_loop().call_later(delay / 1000, self.transport.write, _OK)
            else:
                self.transport.write(_OK)

    def report(self):
        first = first_arrival[0] if first_arrival else None
        report = {"requests": len(ids), "distinct": len(set(ids)), "first": first}
        self.transport.write(_response(json.dumps(report).encode()))
        self.buffer = b""
        ids.clear()
        first_arrival.clear()


async def serve(port: int) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
