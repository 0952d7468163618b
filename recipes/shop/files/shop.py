"""A shop small enough to read: GET /, GET /health, GET /items and POST /items."""

import json
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psycopg2

SETTINGS = json.loads(Path("settings.json").read_text())


def query(sql: str, *values: object) -> list[tuple[Any, ...]]:
    with closing(psycopg2.connect(dbname="shop")) as database, database:
        cursor = database.cursor()
        cursor.execute(sql, values)
        return list(cursor.fetchall())


class Shop(BaseHTTPRequestHandler):
    def reply(self, status: int, content: object) -> None:
        body = json.dumps(content).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        if self.path == "/":
            self.reply(200, {"greeting": SETTINGS["greeting"]})
        elif self.path == "/health":
            self.reply(200, {"items": query("SELECT count(*) FROM items")[0][0]})
        elif self.path == "/items":
            rows = query("SELECT name, cents FROM items ORDER BY name")
            self.reply(200, {name: cents for name, cents in rows})
        else:
            self.reply(404, {"error": "no such page"})

    def do_POST(self) -> None:
        if self.path != "/items":
            return self.reply(404, {"error": "no such page"})
        try:
            item = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            insert = "INSERT INTO items VALUES (%s, %s) RETURNING name"
            query(insert, item["name"], item["cents"])
        except (KeyError, TypeError, ValueError, psycopg2.DatabaseError) as error:
            return self.reply(400, {"error": str(error)})
        self.reply(201, item)


ThreadingHTTPServer(("127.0.0.1", SETTINGS["port"]), Shop).serve_forever()
