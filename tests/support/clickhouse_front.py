"""ClickHouse's HTTP interface in front of chdb, which is the real engine: `python clickhouse_front.py PORT`.

It serves bagtag's reader, and the Collector's exporter with compression off. The exporter's driver wants
two replies in a form of the Native format that only a server writes, so those are encoded here.
"""

import base64
import json
import os
import re
import struct
import sys
import tempfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

from chdb.session import Session

HELLO = "SELECT displayName(), version(), revision(), timezone()"
LOGIN = ("default", os.environ.get("CLICKHOUSE_PASSWORD", ""))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def string(text):
    return varint(len(text.encode())) + text.encode()


def native_block(reply):
    """`reply` is a result in JSONCompact whose columns are strings or 32-bit numbers."""
    block = b"\x01\x00\x02\xff\xff\xff\xff\x00" + varint(len(reply["meta"])) + varint(len(reply["data"]))
    for index, column in enumerate(reply["meta"]):
        values = [row[index] for row in reply["data"]]
        encoded = (string(value) if isinstance(value, str) else struct.pack("<I", value) for value in values)
        block += string(column["name"]) + string(column["type"]) + b"\x00" + b"".join(encoded)
    return block


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        options = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        body = self.read_body()
        if self.login() != LOGIN:
            return self.reply(
                403, b"Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)"
            )
        try:
            engine.query(f"USE `{options.get('database', 'default')}`")
            self.reply(200, answer(options, body))
        except RuntimeError as error:
            self.reply(404 if re.search("UNKNOWN_(TABLE|DATABASE)", str(error)) else 500, str(error).encode())

    def login(self):
        if "x-clickhouse-user" in self.headers:
            return self.headers["x-clickhouse-user"], self.headers.get("x-clickhouse-key", "")
        pair = base64.b64decode(self.headers.get("authorization", "").removeprefix("Basic ")).decode()
        return pair.partition(":")[0] or "default", pair.partition(":")[2]

    def read_body(self):
        if self.headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


def answer(options, body):
    if options.get("query", "").startswith("INSERT"):
        with tempfile.NamedTemporaryFile() as data:
            data.write(body)
            data.flush()
            insert = options["query"].removesuffix("FORMAT Native")
            return engine.query(f"{insert} FROM INFILE '{data.name}' FORMAT Native").bytes()
    sql = body.decode()
    if sql == HELLO or sql.startswith("DESCRIBE"):
        return native_block(json.loads(engine.query(sql, "JSONCompact").bytes()))
    bound = {
        name.removeprefix("param_"): value for name, value in options.items() if name.startswith("param_")
    }
    return engine.query(sql, options.get("default_format", "TabSeparated"), params=bound).bytes()


if __name__ == "__main__":
    engine = Session(sys.argv[2])
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
