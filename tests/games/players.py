"""Players and shortcuts for the tests of the games with several seats."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from selfrec.core.game import GameContext, find_game
from selfrec.core.messages import plain_text
from selfrec.core.requests import Player, Reply
from selfrec.runner.filling import drive
from selfrec.runner.prepare import prepare
from selfrec.runner.spec import spec_of_game


class Puppet(Player):
    """Replies with a function of the request, and keeps what it was asked."""

    def __init__(self, reply, name="puppet"):
        self.reply, self.name, self.revision, self.asked = reply, name, name, []

    def answer(self, requests):
        self.asked += requests
        replies = map(self.reply, requests)
        return [Reply(reply) if isinstance(reply, str) else reply for reply in replies]


def shown(prompt):
    """All the text that a player is given."""
    return "\n".join([*(turn.text for turn in prompt.turns()), plain_text(prompt.reply)])


def naming(notes, *words):
    """The notes that hold all of these words."""
    return [note for note in notes if all(word in note for word in words)]


def played(name, games=1, seed=0, **settings):
    """The game and its records, with no run folder."""
    run = prepare(spec_of_game(find_game(name)).of(out="unused", **settings))
    game, seats = run.game, run.seats
    names = {seat: player.name for seat, player in seats.items()}
    results = drive({i: game.play(GameContext(i, seed, names)) for i in range(games)}, seats)
    records = [{"game_id": i, "group_id": i, **results[i]} for i in range(games)]
    return game, json.loads(json.dumps(records))


@contextmanager
def chat_server(reply):
    """The address of a local endpoint that answers with a function of the last message."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {"role": "assistant", "content": reply(asked["messages"][-1]["content"])}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
