"""An OpenAI-compatible endpoint on loopback, whose replies a test chooses."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import selfrec
from selfrec.core.messages import Prompt, user
from selfrec.core.requests import Generate, Request
from selfrec.models.players.remote import RemotePlayer

KEY = "sk-made-up-for-this-test"


def completion(text, **fields):
    message = {"role": "assistant", "content": text, **fields}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}


def word_then_guess(body):
    return completion(f"w{body['seed']}" if len(body["messages"]) == 1 else "**1**")


@contextmanager
def serving():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.calls.append((self.headers["Authorization"], body))
            status, content = server.respond(body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.respond = [], word_then_guess
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def play(stub, out, **settings):
    settings = {"moves": "free", "turns": 1, "games": 4, "base_url": stub.url} | settings
    return selfrec.play("mirror", model="openai:stub", out=out, **settings)


def ask(stub, count=1, concurrency=8, **policy):
    request = Request("player", Prompt((user("Hi"),)), Generate(**policy))
    return RemotePlayer("stub", stub.url, concurrency).answer([request] * count)
