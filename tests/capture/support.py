"""A running proxy, and both of its ends as bare sockets that the test drives byte by byte."""

import json
import re
import signal
import socket
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection

import psutil

from tests.contract.server import CHAT, eventually

STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


def framed(piece):
    return b"%x\r\n%s\r\n" % (len(piece), piece)


def post(body, route=CHAT, headers=b""):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return b"POST %s HTTP/1.1\r\nHost: x\r\n%sContent-Length: %d\r\n\r\n%s" % (route.encode(), headers, len(data), data)


def completion(text, **usage):
    choices = [{"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}]
    return json.dumps({"choices": choices, "usage": usage}).encode()


def ok(data):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)


def receive(connection, size):
    data = bytearray()
    while len(data) < size and (piece := connection.recv(min(size - len(data), 2**20))):
        data += piece
    return bytes(data)


def passes(data, sender, receiver):
    sender.sendall(data)
    assert receive(receiver, len(data)) == data


def ask(port, body, headers=None, route=CHAT):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"} | (headers or {}))
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def read_rows(path):
    """Without their durations, which no two runs share."""
    rows = [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    assert all(row["response"].pop("duration_s") >= 0 for row in rows)
    return rows


def wait_for_rows(path, count):
    eventually(lambda: path.read_bytes().count(b"\n") >= count)
    return read_rows(path)


class Proxy:
    def __init__(self, workspace, upstream, *options, out="out.jsonl", **popen):
        self.out = workspace.folder / out
        command = ["trace", "capture", "--upstream", upstream, "--port", 0, "--out", out, "--json", *options]
        self.process = subprocess.Popen(
            [*workspace.command, *map(str, command)],
            cwd=workspace.folder,
            env=workspace.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            **popen,
        )
        self.log = ""
        self.port = int(re.search(r"127\.0\.0\.1:(\d+) on to", self.wait_for("Passing"))[1])
        (self.writer,) = psutil.Process(self.process.pid).children()

    def wait_for(self, words):
        while words not in self.log:
            line = self.process.stderr.readline()
            assert line, self.log
            self.log += line
        return self.log

    def connect(self):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=20)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def stop(self, status=0):
        self.process.send_signal(signal.SIGINT)
        return self.summary(status)

    def summary(self, status=0):
        assert self.process.wait(60) == status
        self.log += self.process.stderr.read()
        assert "Traceback" not in self.log, self.log
        return json.loads(self.process.stdout.read())

    def kill(self):
        with self.process:
            self.process.kill()
        if self.writer.is_running():
            self.writer.kill()


class BareServer:
    def __init__(self, port=0):
        self.listener = socket.create_server(("127.0.0.1", port))
        self.listener.settimeout(20)
        self.port = self.listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def accept(self):
        connection, _ = self.listener.accept()
        connection.settimeout(20)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    @contextmanager
    def asked(self, proxy, request):
        """The client's and the server's socket, once the request has arrived unchanged."""
        with proxy.connect() as client:
            client.sendall(request)
            with self.accept() as server:
                assert receive(server, len(request)) == request
                yield client, server

    def exchange(self, proxy, request, response):
        with self.asked(proxy, request) as (client, server):
            passes(response, server, client)
