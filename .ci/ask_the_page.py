"""Starts the page with these arguments of python, and has it draw once."""

import json
import subprocess
import sys
from urllib.request import ProxyHandler, Request, build_opener

with subprocess.Popen([sys.executable, *sys.argv[1:]], stdout=subprocess.PIPE, text=True) as server:
    try:
        address = next(word for line in server.stdout or () for word in line.split() if word.startswith("http://"))
        fetch = build_opener(ProxyHandler({})).open
        assert b"<title>nanoVICIS</title>" in fetch(address).read()
        *context, query = (key for key, _ in json.load(fetch(f"{address}about"))["pictures"][:4])
        question = json.dumps({"pairs": [[context, query]], "seed": 0}).encode()
        answer = fetch(Request(f"{address}draw", question, {"Content-Type": "application/json"})).read()
        assert answer.count(b"data:image/png") == 8, answer
    finally:
        server.terminate()
