"""serve FOLDER: serves it on port 80 of the sandbox's "outside" namespace."""

import functools
import http.server
import socketserver
import sys


class Handler(http.server.SimpleHTTPRequestHandler):
    # apt fetches hundreds of small files over one connection.
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: object) -> None:
        pass


# Not HTTPServer, which looks up its own name when it starts.
class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


Server(("0.0.0.0", 80), functools.partial(Handler, directory=sys.argv[1])).serve_forever()
