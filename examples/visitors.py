"""visitors.py PORT COUNT: uses the starter lab's library.py, nearly always in the usual ways."""
import http.client
import json
import random
import sys

WORDS = "amber brook cedar dusk ember fern gale heath inlet juniper kelp loam moss".split()
RARE = [
    ("GET", "/books/1313", None),
    ("GET", "/books/4242", None),
    ("GET", "/books/77777", None),
    ("GET", "/books?title=zebra", None),
    ("POST", "/loans", json.dumps({"book": 1, "days": 999})),
]
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
count, dice = int(sys.argv[2]), random.Random(1)
# Each just once, and late, when the sieve is at its strictest.
rare = dict(zip(dice.sample(range(count // 2, count), len(RARE)), RARE))
for number in range(count):
    book = dice.choice([dice.randrange(1300), dice.randrange(1400, 4200)])
    usual = [
        ("GET", f"/books/{book}", None),
        ("GET", f"/books?title={dice.choice(WORDS)}+{dice.choice(WORDS)}", None),
        ("POST", "/loans", json.dumps({"book": book, "days": dice.randrange(1, 60)})),
        ("POST", "/sessions", json.dumps({"user": f"reader-{book}", "password": "hunter2"})),
    ]
    method, path, body = rare.get(number) or dice.choices(usual, [70, 15, 10, 5])[0]
    headers = {"Authorization": "Bearer hunter2", "Content-Type": "application/json"}
    connection.request(method, path, body and body.encode(), headers)
    connection.getresponse().read()
