"""publisher.py FOLDER [CERTIFICATE KEY]: serves it on loopback, with a login if over TLS.

Prints its port, and logs each request to stderr.
"""

import base64
import functools
import http.server
import socketserver
import ssl
import sys

folder, *tls = sys.argv[1:]
LOGIN = "Basic " + base64.b64encode(b"ci:hunter2-secret").decode()


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        # As a proxy, it answers for this host itself.
        self.path = self.path.removeprefix("http://proxied.invalid")
        login = "Bearer hunter2-secret" if self.path.startswith("/bearer/") else LOGIN
        if tls and self.headers["Authorization"] != login:
            self.send_error(401)
        else:
            super().do_GET()


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


server = Server(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
if tls:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls[0], tls[1])
    server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
print(server.server_address[1], flush=True)
server.serve_forever()
