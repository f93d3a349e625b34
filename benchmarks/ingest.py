"""Accepting messages through the real web server, singly and in batches."""

import asyncio
import time

import aiohttp
import click
import uvloop

from benchmarks.rig import free_port, payload, running, scratch_rig, wait_for
from workers import web


@click.command()
@click.option("--seconds", default=8, show_default=True, help="For each measurement.")
@click.option("--size", default=1024, show_default=True, help="Bytes in a payload.")
def ingest(seconds: int, size: int) -> None:
    """Messages accepted a second, one to a call and 500 to a call. Nothing is delivered."""
    url = web.local_url("127.0.0.1", port := free_port())
    message = b'{"type":"event.0","data":%s}' % bytes(payload(size))
    batch = b'{"messages":[%s]}' % b",".join([message] * 500)
    with scratch_rig() as rig, running(rig.part("web", f"--port={port}")):
        key = rig.tenant("ingest", channel_count=50)
        wait_for(lambda: web.answers(url))
        singly = uvloop.run(_calls_a_second(f"{url}/api/v1/messages", key, message, 16, seconds))
        calls = uvloop.run(_calls_a_second(f"{url}/api/v1/messages/batch", key, batch, 4, seconds))
    print(f"One to a call, 16 connections: {singly:>8,.0f}/s")
    print(f"500 to a call, 4 connections:  {calls * 500:>8,.0f}/s  ({calls * 500 / singly:.1f}x)")


async def _calls_a_second(url: str, key: str, body: bytes, connections: int, seconds: int) -> float:
    async def keep_calling() -> int:
        calls = 0
        while time.monotonic() - started < seconds:
            async with session.post(url, data=body) as reply:
                assert reply.status == 202, await reply.text()
                await reply.read()
            calls += 1
        return calls

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session:
        started = time.monotonic()
        calls = await asyncio.gather(*(keep_calling() for _ in range(connections)))
        return sum(calls) / (time.monotonic() - started)
