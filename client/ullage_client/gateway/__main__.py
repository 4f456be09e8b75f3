"""The gateway's command line."""

import argparse
import os
import resource

import uvicorn
import uvloop

from ullage_client.client import DEFAULT_URL, AsyncClient
from ullage_client.gateway.app import create_app

_WANTED_DESCRIPTORS = 65_536


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m ullage_client.gateway",
        description="Serve OpenAI's API for a Triton's Ullage models. Set ULLAGE_API_KEY to require a key.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--triton-url", default=DEFAULT_URL, help="Triton's gRPC host:port")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--port", type=int, default=9000, help="the port to listen on")
    parser.add_argument("--max-body-bytes", type=int, default=32 << 20, help="the largest request body")
    parser.add_argument("--drain-seconds", type=int, default=30, help="how long SIGTERM waits for requests")
    return parser.parse_args()


def _raise_descriptor_limit() -> None:
    """Each open request holds a socket, and the usual soft limit of 1,024 is less than an engine admits."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_DESCRIPTORS)), hard))


def _api_key() -> str | None:
    """A Secret that was made from a file ends in a newline, which no header can carry."""
    written = os.environ.get("ULLAGE_API_KEY", "")
    if written.isspace():
        raise SystemExit("ULLAGE_API_KEY holds only whitespace. Give it a key, or unset it.")
    return written.strip() or None


async def _serve(flags: argparse.Namespace, api_key: str | None) -> None:
    async with AsyncClient(flags.triton_url) as client:
        config = uvicorn.Config(
            create_app(client, api_key, flags.max_body_bytes),
            host=flags.host,
            port=flags.port,
            log_level="warning",
            access_log=False,
            lifespan="off",
            http="h11",  # httptools would take headers of any size
            ws="none",
            proxy_headers=False,
            server_header=False,
            # Longer than clients and load balancers keep a connection, so that they are the ones to close it.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=flags.drain_seconds,
        )
        await uvicorn.Server(config).serve()


if __name__ == "__main__":
    _raise_descriptor_limit()
    try:
        uvloop.run(_serve(_parse_flags(), _api_key()))
    except KeyboardInterrupt:  # uvicorn raises the signal again once it has drained
        raise SystemExit(130) from None
