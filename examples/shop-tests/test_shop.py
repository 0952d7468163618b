"""Tests of the starter lab's `web` role. They change its database, and pass every time,
because every run gets a clean bench."""

import json
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest


def call(path, item=None):
    body = json.dumps(item).encode() if item else None
    with urlopen(f"http://127.0.0.1{path}", body) as response:
        return response.headers["Server"], json.load(response)


def test_nginx_is_in_front():
    server, page = call("/")
    assert server.startswith("nginx")
    assert page["greeting"]


def test_a_new_item_is_stored():
    assert call("/items")[1] == {"bench": 19900, "vice": 4500}
    call("/items", {"name": "saw", "cents": 1250})
    assert call("/items")[1]["saw"] == 1250


def test_a_negative_price_is_refused():
    with pytest.raises(HTTPError, match="400"):
        call("/items", {"name": "debt", "cents": -1})
