"""A `command` agent for a model too small to call tools: it shows main.py, and writes back the reply's code block.

Usage: agent.py messages|chat|responses [--stream] [--again TEXT]. It counts no tokens and classifies no errors.
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from urllib.request import Request, urlopen

APIS = {
    "messages": ("ANTHROPIC", "/v1/messages", "messages"),
    "chat": ("OPENAI", "/chat/completions", "messages"),
    "responses": ("OPENAI", "/responses", "input"),
}


def ask(api, prompt, stream):
    maker, path, key = APIS[api]
    body = {"model": os.environ["NASDE_MODEL"], "stream": stream, key: [{"role": "user", "content": prompt}]}
    headers = {"content-type": "application/json", "authorization": f"Bearer {os.environ[f'{maker}_API_KEY']}"}
    body |= {"max_tokens": 80} if api == "messages" else {}
    with urlopen(Request(os.environ[f"{maker}_BASE_URL"] + path, json.dumps(body).encode(), headers)) as reply:
        if stream:
            return "".join(delta(json.loads(line[6:])) or "" for line in reply if line.startswith(b"data: {"))
        whole = json.load(reply)
    if api == "chat":
        return whole["choices"][0]["message"]["content"]
    return whole.get("output", [whole])[0]["content"][0]["text"]


def delta(event):
    match event.get("type"):
        case None:
            return event["choices"][0]["delta"].get("content")
        case "content_block_delta":
            return event["delta"]["text"]
        case "response.output_text.delta":
            return event["delta"]
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("api", choices=APIS)
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--again", help="a second prompt, whose reply is the one that counts")
    options, code, rules = parser.parse_args(), Path("main.py"), Path("AGENTS.md")
    parts = [f"```python\n{code.read_text()}```", sys.stdin.read(), rules.read_text() if rules.exists() else ""]
    prompt = "\n".join([*filter(None, map(str.strip, parts)), "Reply with the corrected code in one code block."])
    for text in filter(None, (prompt, options.again)):
        print(said := ask(options.api, text, options.stream))
    if block := re.search(r"```\w*\n(.*?)```", said, re.DOTALL):
        code.write_text(block[1])
