"""greeter.py serve WORD | call PORT: a gRPC service and its client, in bytes written by hand."""
import concurrent.futures
import sys

import grpc

METHOD = "/shop.Greeter/Greet"


def field(number: int, text: bytes) -> bytes:
    return bytes([number << 3 | 2, len(text)]) + text


def greet(request: bytes, context: grpc.ServicerContext) -> bytes:
    name = request[2:2 + request[1]]
    if name == b"nobody":
        context.abort(grpc.StatusCode.NOT_FOUND, "who?")
    return field(1, sys.argv[2].encode() + b" " + name)


if sys.argv[1] == "serve":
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
