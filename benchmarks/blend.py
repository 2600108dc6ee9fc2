"""Four documents cached on one node and blended in a new order on another, beside a prefill."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

import kvcluster
from benchmarks.blend_texts import DOCUMENTS, FOLLOW_UP, OPENING, QUESTION
from benchmarks.race import Contender, Figure, Rounds, race
from benchmarks.report import Report
from kvcluster.cli.main import Json
from kvcluster.engines.transformers import CachedModel, attach
from kvcluster.engines.transformers.blend_options import DEFAULT_RECOMPUTE
from kvcluster.engines.transformers.caches import CACHE_ARGUMENT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARES = (0.0, 0.05, DEFAULT_RECOMPUTE, 0.3, 0.5, 1.0)
ORDERS = ((2, 0, 3, 1), (3, 1, 2, 0))
FIRST_TOKEN: dict[str, Any] = {
    "max_new_tokens": 1,
    "do_sample": False,
    "return_dict_in_generate": True,
    "output_logits": True,
}


@dataclass(frozen=True)
class Prompt:
    ids: torch.Tensor
    documents: list[tuple[int, int]]

    @classmethod
    def of(cls, tokenizer: Any, order: Sequence[int]) -> "Prompt":
        texts = [OPENING, *(DOCUMENTS[each] for each in order), QUESTION]
        pieces = [tokenizer.encode(each) for each in texts]
        ends = itertools.accumulate(map(len, pieces))
        spans = [(start, len(piece)) for start, piece in zip(ends, pieces[1:-1], strict=False)]
        return cls(torch.tensor([list(itertools.chain(*pieces))]), spans)


def run(rounds: int) -> Report:
    transformers_logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = [Prompt.of(tokenizer, order) for order in ORDERS]
    follow_up = torch.tensor([tokenizer.encode(FOLLOW_UP)])
    with (
        kvcluster.local(nodes=2, config={"pool": {"size": "96MiB", "device": "cpu"}}) as cluster,
        attach(cluster, model, name="a", node=0, weights="benchmark") as a,
        attach(cluster, model, name="b", node=1, weights="benchmark") as b,
    ):
        for document in DOCUMENTS:
            a.generate(torch.tensor([tokenizer.encode(document)]), max_new_tokens=1)
        seconds = _time_first_token(model, b, prompts[0], rounds)
        divergences = [_divergences(model, b, each, follow_up) for each in prompts]
        pulled = sum(n for name, n in b.stats().items() if name.startswith("pulled_bytes."))

    figures = {name: Figure.of([1e3 * s for s in each], "ms") for name, each in seconds.items()}
    for share in SHARES:
        means = [1e3 * float(each[share].mean()) for each in divergences]
        figures[f"divergence_{share:g}"] = Figure.of(means, "millinats a token, KL")
    for share in SHARES:
        firsts = [1e3 * float(each[share][0]) for each in divergences]
        figures[f"first_token_divergence_{share:g}"] = Figure.of(firsts, "millinats, KL")
    none, default = (
        statistics.mean(float(each[share].mean()) for each in divergences)
        for share in (0.0, DEFAULT_RECOMPUTE)
    )
    return Report(
        {
            "model": MODEL,
            "prompt_tokens": prompts[0].ids.shape[1],
            "compared_tokens": 1 + follow_up.shape[1],
            "default_recompute": DEFAULT_RECOMPUTE,
            "orders": len(ORDERS),
            "pulled_bytes_in_warm_up": pulled,
            "rounds": rounds,
        },
        {
            "blend_vs_prefill": figures["prefill"].median / figures["blend"].median,
            "closeness_default_vs_none": none / default,
        },
        figures,
    )


def _time_first_token(
    model: Any, cached: CachedModel, prompt: Prompt, rounds: int
) -> dict[str, list[float]]:
    def was_blended() -> bool:
        reuse, has_missed = cached.last_reuse, "blend.missed_tokens" in cached.stats()
        return reuse.tokens == 0 and reuse.blended_tokens > 0 and not has_missed

    def blend() -> None:
        cached.generate(prompt.ids, documents=prompt.documents, **FIRST_TOKEN)

    def prefill() -> None:
        model.generate(prompt.ids, **FIRST_TOKEN)

    contenders = {
        "blend": Contender(blend, lambda: None, was_blended),
        "prefill": Contender(prefill, lambda: None, lambda: True),
    }
    return race(contenders, rounds)


@torch.no_grad()
def _divergences(
    model: Any, cached: CachedModel, prompt: Prompt, follow_up: torch.Tensor
) -> dict[float, torch.Tensor]:
    """By share, KL(exact, blended) at the first token and after each token of `follow_up`."""

    def log_probabilities(output: Any) -> torch.Tensor:
        later = model(follow_up, **{CACHE_ARGUMENT: output[CACHE_ARGUMENT]}).logits[0]
        return torch.cat([output.logits[0], later]).double().log_softmax(-1)

    exact, found = log_probabilities(model.generate(prompt.ids, **FIRST_TOKEN)), {}
    for share in SHARES:
        options: dict[str, Any] = {"documents": prompt.documents, "recompute": share, **FIRST_TOKEN}
        ours = log_probabilities(cached.generate(prompt.ids, **options))
        found[share] = (exact.exp() * (exact - ours)).sum(-1)
    return found


def command(rounds: Rounds = 11, as_json: Json = False) -> None:
    """SmolLM2's first token after four cached documents in a new order, and its divergence."""
    run(rounds).show(as_json)
