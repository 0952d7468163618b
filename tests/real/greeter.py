"""greeter.py serve WORD | call PORT | http WORD: protobuf services, in bytes written by hand."""
import concurrent.futures
import http.server
import sys

import grpc

METHOD = "/shop.Greeter/Greet"


def field(number: int, text: bytes) -> bytes:
    return bytes([number << 3 | 2, len(text)]) + text


def greeting(request: bytes) -> bytes:
    return field(1, sys.argv[2].encode() + b" " + request[2:2 + request[1]])


def greet(request: bytes, context: grpc.ServicerContext) -> bytes:
    if b"nobody" in request:
        context.abort(grpc.StatusCode.NOT_FOUND, "who?")
    return greeting(request)


class Plain(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: application/x-protobuf\r\n\r\n")
        self.wfile.write(greeting(request))


if sys.argv[1] == "http":
    plain = http.server.HTTPServer(("127.0.0.1", 0), Plain)
    print(plain.server_port, flush=True)
    plain.serve_forever()
elif sys.argv[1] == "serve":
    handlers = {"Greet": grpc.unary_unary_rpc_method_handler(greet)}
    service = grpc.method_handlers_generic_handler("shop.Greeter", handlers)
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()
else:
    channel = grpc.insecure_channel(f"127.0.0.1:{sys.argv[2]}", [("grpc.enable_http_proxy", 0)])
    for name in [b"reader", b"nobody"]:
        try:
            print(channel.unary_unary(METHOD)(field(1, name) + field(2, b"hunter2"))[2:].decode())
        except grpc.RpcError as error:
            print(error.code().name)
