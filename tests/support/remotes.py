"""Servers on loopback for the remote cache: a small HTTP one that can misbehave, and moto's S3."""

import os
import re
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jobs

SECRET = "5ecret-that-signs-the-entries"


class WebServer(ThreadingHTTPServer):
    """Keeps what is PUT. A method in `refused` gets that status, and one in `held` waits."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/kernels"
        self.files, self.refused, self.held = {}, {}, set()
        self.methods, self.credentials = [], set()
        self.release = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.credentials.add((self.headers.get("Authorization"), query))
        server.methods.append(self.command)
        if self.command in server.held:
            server.release.wait()
        if self.command == "PUT" and "PUT" not in server.refused:
            server.files[path] = sent
        status = server.refused.get(self.command, 200 if path in server.files else 404)
        body = server.files[path] if (self.command, status) == ("GET", 200) else b""
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_PUT = answer

    def log_message(self, *arguments):
        pass


@contextmanager
def web_server():
    with WebServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()


@contextmanager
def s3_server(log):
    """The server's process, and variables that lead a client to its bucket and to nothing else."""
    with log.open("w") as output:
        command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", "0"]
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        jobs.wait_until(lambda: process.poll() is not None or "CTRL+C" in log.read_text())
        assert process.poll() is None, log.read_text()
        endpoint = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{endpoint}/fleet", method="PUT")).close()
        variables = {
            "DSL_KERNELS_REMOTE": "s3://fleet/kernels",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy-access-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }
        yield process, variables
    finally:
        process.kill()
        process.wait()
