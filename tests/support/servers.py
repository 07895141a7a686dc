"""Ask a server that a test has started on loopback."""

import json
import time
import urllib.request


def answer(server, url, body):
    """Ask until the server listens."""
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    without_proxy, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 300
    while True:
        assert server.poll() is None and time.monotonic() < deadline
        try:
            return json.load(without_proxy.open(request, timeout=300))
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
            time.sleep(0.5)
