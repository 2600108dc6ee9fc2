"""`RequestBuilder` against the tokens that a real server logs as it hands them to its engine."""

import asyncio
import copy
import json
import os
import re
from urllib.error import HTTPError

import pytest
from transformers import AutoConfig, AutoTokenizer

from benchmarks.vllm_server import Server
from kvcluster import KVClusterError
from kvcluster.engines.vllm import RequestBuilder
from tests.builders import eventually
from tests.vllm_engine.engines import SERVER

# It prints all that the APIs convert, and like some real ones takes a system message only first.
# It ignores the effort "none", so that vLLM must find another one for disabled thinking.
TEMPLATE = """
{{- greeting }} Effort: {{ reasoning_effort if reasoning_effort in ('low', 'high') else 'max' }}
{%- if tools %} Tools: {{ tools | tojson }}{% endif %}
{%- for message in messages %}
  {%- if message.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}
  <|im_start|>{{ message.role }} {{ message.name }}
  {%- if message.reasoning %}<think>{{ message.reasoning }}</think>{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{% endif %}
"""
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SYSTEM = "You answer questions about tides, briefly."
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "Gives the next high tide.", "parameters": SCHEMA}


def said(role, *content, **fields):
    is_text = isinstance(content[0], str)
    return {"role": role, "content": content[0] if is_text else list(content), **fields}


def text(words):
    return {"type": "text", "text": words}


def talk(*messages, **fields):
    return {"model": "tiny", "max_tokens": 1, "messages": list(messages), **fields}


def response(items, **fields):
    return {"model": "tiny", "max_output_tokens": 1, "input": items, **fields}


QUESTION = said("user", "When is high tide in Brest?")
THOUGHT = said("assistant", {"type": "thinking", "thinking": "Hm.", "signature": ""}, text("Noon."))
CALL = {"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "Brest"}}
CLEAR = {
    "completion": ("/v1/completions", {"prompt": SYSTEM, "max_tokens": 1}),
    "chat": (CHAT, talk(said("system", SYSTEM), QUESTION)),
    "chat with parts": (CHAT, talk(said("user", text("When is high tide?")))),
    "chat with a name": (CHAT, talk(said("user", "When?", name="Ada"))),
    "chat with a field of its own": (CHAT, talk(QUESTION, add_generation_prompt=False)),
    "chat with tools": (CHAT, talk(QUESTION, tools=[{"type": "function", "function": FUNCTION}])),
    "messages": (MESSAGES, talk(QUESTION)),
    "messages with system": (MESSAGES, talk(QUESTION, system=SYSTEM, cache_salt="tenant")),
    "messages with system blocks": (
        MESSAGES,
        talk(QUESTION, system=[text("x-anthropic-billing-header: 7"), text(SYSTEM)]),
    ),
    "messages with a late system": (MESSAGES, talk(QUESTION, said("system", SYSTEM), QUESTION)),
    "messages with tools": (
        MESSAGES,
        talk(
            QUESTION,
            said("assistant", text("I will look."), CALL),
            said("user", {"type": "tool_result", "tool_use_id": "c1", "content": "12:04"}),
            tools=[{"name": "tide", "input_schema": SCHEMA}],
        ),
    ),
    "response": (RESPONSES, response("When is high tide?", instructions=SYSTEM)),
    "response with tools": (
        RESPONSES,
        response(
            [
                QUESTION,
                {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c1", "output": "12:04"},
            ],
            tools=[{"type": "function", **FUNCTION}],
            reasoning={"effort": "high"},
        ),
    ),
}
AMBIGUOUS = {
    "disabled thinking": talk(QUESTION, thinking={"type": "disabled"}),
    "effort": talk(QUESTION, output_config={"effort": "high"}),
    "an earlier thought": talk(QUESTION, THOUGHT, QUESTION),
    "fields of both": talk(QUESTION, system=SYSTEM, add_generation_prompt=False),
}


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    AutoConfig.for_model(
        "llama",
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=1,
        vocab_size=len(tokenizer),
        **sizes,
    ).save_pretrained(folder)
    (folder / "mine.jinja").write_text(TEMPLATE)
    return [
        *(str(folder), "--served-model-name=tiny", "--load-format=dummy", "--dtype=float32"),
        *("--enforce-eager", "--max-model-len=512", "--max-num-seqs=1", "--enable-log-requests"),
        *("--kv-cache-memory-bytes=16M", "--distributed-executor-backend=uni"),
        *("--enable-auto-tool-choice", "--tool-call-parser=hermes"),
        f"--chat-template={folder / 'mine.jinja'}",
        *("--default-chat-template-kwargs", json.dumps({"greeting": "Good day."})),
    ]


@pytest.fixture(scope="module")
def server(arguments, logs):
    variables = os.environ | {"VLLM_LOGGING_LEVEL": "DEBUG"}
    with Server(arguments, next(logs), env=variables, module=SERVER) as server:
        yield server


@pytest.fixture(scope="module")
def builder(server, arguments):
    """It is made while the server starts, and on a running loop, as a gateway would make it."""

    async def make():
        return RequestBuilder(arguments)

    return asyncio.run(make())


def engines_tokens(server, path, body):
    def logged():
        return re.findall(r"details: prompt: .*, prompt_token_ids: (\[.*?\])", log.read_text())

    log = server.wait().log
    before = len(logged())
    server.post(path.removeprefix("/v1/"), body)
    (tokens,) = eventually(lambda: logged()[before:])
    return json.loads(tokens)


@pytest.mark.parametrize("case", CLEAR)
def test_a_body_gives_the_engines_tokens_with_or_without_its_path(server, builder, case):
    path, body = CLEAR[case]
    given, expected = copy.deepcopy(body), engines_tokens(server, path, body)
    for request in (builder.build(given), builder.build(given, path=path)):
        assert list(request.tokens) == expected
        assert request.salt == body.get("cache_salt")
    assert given == body


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_a_body_that_two_apis_read_differently_needs_its_path(server, builder, case):
    body = AMBIGUOUS[case]
    with pytest.raises(KVClusterError, match="say which with path="):
        builder.build(body)
    for path in (CHAT, MESSAGES):
        assert list(builder.build(body, path=path).tokens) == engines_tokens(server, path, body)


def test_a_path_may_have_a_prefix_and_a_query(builder):
    body = AMBIGUOUS["effort"]
    as_messages = builder.build(body, path=MESSAGES).tokens
    assert builder.build(body, path="/llm/v1/messages?beta=true").tokens == as_messages
    with pytest.raises(KVClusterError, match="'/v1/embeddings' is not one of"):
        builder.build(body, path="/v1/embeddings")


def test_a_stateful_body_is_refused(builder):
    with pytest.raises(KVClusterError, match="previous_response_id"):
        builder.build(response("And tomorrow?", previous_response_id="resp_1"))


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (MESSAGES, {"model": "tiny", "system": SYSTEM, "messages": [QUESTION]}, "max_tokens"),
        (CHAT, talk(QUESTION, chat_template="mine"), "trust-request-chat-template"),
        (RESPONSES, response(5), "refuses the body"),
    ],
)
def test_what_the_server_refuses_is_refused(server, builder, path, body, cause):
    with pytest.raises(HTTPError, match="400"):
        engines_tokens(server, path, body)
    with pytest.raises(KVClusterError, match=cause):
        builder.build(body)
