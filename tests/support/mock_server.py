"""A completions server for tests: `mock_server.py MODEL PORT RELAY`. It imports no torch.

It hands each request to the test's process, which listens on the port RELAY and has the model. Like
a real server it logs its arguments and environment, and has a worker. This one ignores SIGTERM.
"""

import json
import os
import signal
import sys
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def serve(answer, port=0):
    """``answer(path, body)`` gives a status and a body: bytes, or what becomes JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = answer(self.path, json.loads(sent or "{}"))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, request, client_address):
            # A client that has given up is no fault.
            if not isinstance(sys.exception(), ConnectionError):
                super().handle_error(request, client_address)

    return Server(("127.0.0.1", port), Handler)


def relay(path, body):
    connection = HTTPConnection("127.0.0.1", int(sys.argv[3]))
    connection.request("POST", path, json.dumps(body))
    response = connection.getresponse()
    status, answer = response.status, response.read()
    if answer.startswith(b'{"die"'):
        print(json.loads(answer)["die"], file=sys.stderr, flush=True)
        os._exit(3)
    return status, answer


if __name__ == "__main__":
    print("Arguments:", sys.argv[1:], "Environment:", dict(os.environ), flush=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not (worker := os.fork()):
        time.sleep(600)
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    relay("/start", {"model": sys.argv[1], "pids": [os.getpid(), worker], "more": sys.argv[4:]})
    serve(relay, int(sys.argv[2])).serve_forever()
