"""The prompts file, and warming through servers. tests/deploy/test_jobs.py loads a model."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from kvcluster.cli import warm
from kvcluster.config.schema import Config
from kvcluster.errors import ConfigError, UnavailableError

EXAMPLE = Path(__file__).parents[2] / "configs" / "prompts.jsonl"


@contextlib.contextmanager
def server(status, answer):
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            heard.append((self.path, json.loads(body)))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{httpd.server_port}", heard
        finally:
            httpd.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_servers_take_turns(capsys):
    text, chat = map(json.loads, EXAMPLE.read_text().splitlines())
    cached = {"prompt_tokens": 50, "prompt_tokens_details": {"cached_tokens": 32}}
    with (
        server(200, {"usage": {"prompt_tokens": 40}}) as (first, heard_first),
        server(200, {"usage": cached}) as (second, heard_second),
    ):
        warm.run(Config(), EXAMPLE, [first, f"{second}/v1/"], as_json=True)
    assert heard_first == [("/v1/completions", text | {"max_tokens": 1})]
    body = {"messages": chat["messages"], "cache_salt": chat["salt"], "max_tokens": 1}
    assert heard_second == [("/v1/chat/completions", body)]
    report = json.loads(capsys.readouterr().out)
    assert report == {"prompts": 2, "prompt_tokens": 90, "reused_tokens": 32}


def test_a_servers_refusal_names_the_line():
    with (
        server(400, {"error": "too long"}) as (url, _),
        pytest.raises(UnavailableError, match=r"line 1: .* answered 400: .*too long"),
    ):
        warm.run(Config(), EXAMPLE, [url], as_json=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Hello", "expected a JSON object"),
        ('{"promt": "a"}', "no field 'promt'"),
        ('{"prompt": ""}', "give either prompt"),
        ('{"prompt": [1, true]}', "give either prompt"),
        ('{"prompt": "a", "messages": [{}]}', "give either prompt"),
        ('{"prompt": "a", "salt": 1}', "salt must be text"),
    ],
)
def test_a_mistake_is_found_before_any_prompt_runs(tmp_path, line, cause):
    (tmp_path / "prompts").write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    with pytest.raises(ConfigError, match=f"line 3: {cause}"):
        warm.read_prompts(tmp_path / "prompts")


@pytest.mark.download
@pytest.mark.slow
def test_text_and_messages_become_the_tokens_that_an_engine_would_use():
    from transformers import AutoTokenizer

    name, prompts = "HuggingFaceTB/SmolLM2-135M-Instruct", warm.read_prompts(EXAMPLE)
    text, chat = map(
        AutoTokenizer.from_pretrained(name).decode, warm._tokenize(Config(model=name), prompts)
    )
    assert text == prompts[0].prompt
    assert chat.endswith("today?<|im_end|>\n<|im_start|>assistant\n")
