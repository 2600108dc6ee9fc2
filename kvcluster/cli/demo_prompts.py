"""The demo's prompts: two questions about one long excerpt of Python's language reference."""

from pydoc_data.topics import topics
from typing import Any

from kvcluster.errors import ModelError

QUESTIONS = ("What is the try statement for?", "When is the finally clause executed?")
ANSWER_TOKENS = 32
_TOPICS = ("try", "with", "for", "while", "raise")
_TEXT_TOKENS = 3000
_FRAME_TOKENS = 96  # room for the question and a chat template


def build_prompts(tokenizer: Any, context_tokens: int) -> list[list[int]]:
    """One for each question. The excerpt is cut to fit the model's context."""
    room = min(_TEXT_TOKENS, context_tokens - _FRAME_TOKENS - ANSWER_TOKENS)
    if room < _FRAME_TOKENS:
        raise ModelError(f"a context of {context_tokens} tokens is too short for the demo")
    text = " ".join(" ".join(topics[name] for name in _TOPICS).split())
    tokens = tokenizer.encode(text, add_special_tokens=False, truncation=True, max_length=room)
    excerpt = tokenizer.decode(tokens).rpartition(". ")[0]
    return [_frame(tokenizer, f"{excerpt}.\n\nQuestion: {question}") for question in QUESTIONS]


def _frame(tokenizer: Any, text: str) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer.encode(f"{text}\nAnswer:"))
    chat = [{"role": "user", "content": text}]
    framed = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(framed, add_special_tokens=False))
