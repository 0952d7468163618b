"""library.py PORT: a small service. With PROGRAM=faulty, one field of its books is wrong."""
import datetime
import http.server
import json
import os
import secrets
import sqlite3
import sys
import urllib.parse
import uuid

WORDS = "amber brook cedar dusk ember fern gale heath inlet juniper kelp loam moss".split()
shelf = sqlite3.connect(":memory:", check_same_thread=False)
shelf.execute("CREATE TABLE books (id INTEGER PRIMARY KEY, title, pages)")
shelf.executemany("INSERT INTO books VALUES (?, ?, ?)", [
    (n, " ".join(WORDS[n // step % 13] for step in (1, 13, 169)), 40 + n * 37 % 900)
    for n in range(5000)
])


def book(number: str) -> tuple[int, object]:
    rows = shelf.execute("SELECT * FROM books WHERE id = ?", [number]).fetchall()
    if not rows:
        return 404, {"error": f"there is no book {number}"}
    id, title, pages = rows[0]
    if os.environ.get("PROGRAM") == "faulty":
        pages += 1
    place: dict[str, object] = {"row": id // 100}
    if id == 4242:
        place["locked"] = True
    rare = {"withdrawn": "water damage"} if id == 1313 else {}
    return 200, {"id": id, "title": title, "pages": pages, "place": place, **rare}


def answer(method: str, path: str, query: dict[str, str], body: bytes) -> tuple[int, object]:
    match method, path.split("/")[1:]:
        case "GET", ["books", number]:
            return book(number)
        case "GET", ["books"]:
            search = "SELECT id, title FROM books WHERE title LIKE ? LIMIT 3"
            rows = shelf.execute(search, [query.get("title", "") + "%"]).fetchall()
            return 200, {"books": [{"id": id, "title": title} for id, title in rows]}
        case "POST", ["loans"]:
            days, now = json.loads(body)["days"], datetime.datetime.now()
            if days > 365:
                return 422, {"error": "too long", "field": "days"}
            until = now + datetime.timedelta(days)
            return 201, {"id": str(uuid.uuid4()), "days": days, "until": f"{until:%F %T}"}
        case "POST", ["sessions"]:
            return 200, {"token": secrets.token_hex(), "lasts": 3600}
    return 404, {"error": "there is no such page"}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        url = urllib.parse.urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(urllib.parse.parse_qsl(url.query))
        status, value = answer(self.command, url.path, query, body)
        text = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass


server = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print(server.server_port, flush=True)
server.serve_forever()
