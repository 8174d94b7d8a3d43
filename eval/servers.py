"""`vllm serve` on loopback, and streamed completions from it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Server:
    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"

    def is_up(self) -> bool:
        with contextlib.suppress(OSError), _open(f"{self.url}/health"):
            return True
        return False

    def post(self, path: str, **body: Any) -> Any:
        headers = {"Content-Type": "application/json"}
        return _open(urllib.request.Request(self.url + path, json.dumps(body).encode(), headers))

    def token_times(self, prompt: list[int], new: int) -> list[float]:
        """When the request was sent, and when each token of its greedy reply came."""
        times, options = [time.perf_counter()], {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        with self.post("/v1/completions", prompt=prompt, max_tokens=new, stream=True, **options) as events:
            for line in events:
                if line.startswith(b"data: {"):
                    times += [time.perf_counter()] * len(json.loads(line[6:])["choices"][0]["token_ids"])
        assert len(times) == new + 1, f"{len(times) - 1} tokens came in place of {new}"
        return times


@contextlib.contextmanager
def serving(model: str | Path, *flags: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, *flags], stdout=log, stderr=log, process_group=0)
        try:
            while not (server := Server(port)).is_up():
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"vLLM stopped:\n{log.read()[-8000:]}")
                time.sleep(0.5)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()
