"""Each kind of model and of parallelism: what one engine computed, another on another node hits."""

import pytest

from kvcluster import Request
from kvcluster.engines.vllm.releases.engine import RELEASE
from tests.builders import eventually
from tests.vllm_engine import cpu_workers, interference
from tests.vllm_engine.engines import counters, forget, used_blocks
from tests.vllm_engine.families import FAMILIES
from tests.vllm_engine.hits import answer_with_pages, own_tokens
from tests.vllm_engine.models import fresh_prompt

GENERATING = [name for name in FAMILIES if "pooling" not in name]
DRAFTING = ["eagle", "mtp", "lfm2_eagle"]
NEXT_TURN = ["eagle", "pipeline", "gemma3", "llama4", "lfm2", "deepseek_v3"]
ON_EVERY_RELEASE = ["eagle", "gemma4", "lfm2", "pipeline"]


def marks(name):
    is_too_old = name in (*DRAFTING, "pipeline") and RELEASE < (0, 34)
    skip = pytest.mark.skipif(is_too_old, reason="0.32 keys no draft, and runs no stages on a CPU")
    return [skip, *[pytest.mark.every_release] * (name in ON_EVERY_RELEASE)]


@pytest.fixture(scope="module")
def cluster(two_nodes):
    with two_nodes(placement={"shards_per_node": 2}) as running:
        yield running


@pytest.fixture
def pair(cluster, start, tmp_path, request):
    model, settings = FAMILIES[request.param].write(tmp_path)
    ranks = settings.get("tensor_parallel_size", 1) * settings.get("pipeline_parallel_size", 1)
    a, b = (start(model, f"{request.param}-{node}", node, settings) for node in (0, 1))
    a.await_attachment(cluster), b.await_attachment(cluster)
    shards = {each["name"]: set(each["shards"]) for each in cluster.status()["workers"]}
    assert len(shards[b.name] & {"node1-cpu0", "node1-cpu1"}) == ranks
    return request.param, cluster, a, b


@pytest.mark.parametrize(
    "pair", [pytest.param(name, marks=marks(name)) for name in GENERATING], indirect=True
)
def test_the_other_node_resumes_exactly(pair):
    name, cluster, a, b = pair
    block = FAMILIES[name].block
    hit = (2 if block > 128 else 5) * block
    prompt = fresh_prompt(hit + 5)

    assert saved(cluster, a, prompt, hit).cached == 0
    own, own_pages = a.call(answer_with_pages, prompt, hit)
    other, other_pages = b.call(answer_with_pages, prompt, hit)
    assert (own.cached, b.call(counters)["loaded_tokens"]) == (hit, hit)
    assert "loaded_tokens" not in a.call(counters)
    assert other == own
    assert other_pages == own_pages
    assert len(set(own_pages.values())) > 2

    kinds = b.call(interference.group_kinds)
    credited = hit if set(kinds) == {"full"} else 0
    eventually(lambda: own_tokens(cluster, prompt)[a.name] == credited)
    check_damage_shows(b, prompt, hit, len(kinds), has_draft=name in DRAFTING)
    if name in DRAFTING:
        check_look_ahead(cluster, a, b, block)
    if name in NEXT_TURN:
        check_next_turn(cluster, a, b, block)

    cold = saved(cluster, a, prompt := fresh_prompt(block + 5), block)
    b.call(interference.fail_on_last_rank, kinds[-1])
    assert b.ask(prompt, max_tokens=2) == cold
    assert (b.call(counters)["failed_loads"], b.call(used_blocks)) == (1, 0)


def saved(cluster, engine, prompt, num_tokens):
    answer = engine.ask(prompt, max_tokens=2)
    eventually(lambda: cluster.lookup(Request(prompt)).tokens == num_tokens)
    return answer


def check_damage_shows(engine, prompt, hit, num_groups, has_draft):
    def outputs():
        answer = engine.ask(prompt, max_tokens=2)
        assert answer.cached == hit
        engine.call(forget)
        return answer.logprobs, has_draft and engine.call(cpu_workers.draft_outputs)[:1]

    engine.call(forget)
    if has_draft:
        engine.call(cpu_workers.watch_draft)
    intact = outputs()
    for group in range(num_groups):
        engine.call(interference.damage_next_load, group)
        assert outputs() != intact, f"group {group} makes no difference"
    assert outputs() == intact


def check_next_turn(cluster, a, b, block):
    """The block in which the first turn's prompt ended was filled by decoding."""
    prompt = fresh_prompt(4 * block - 3)
    turn = prompt + a.ask(prompt, max_tokens=8).tokens + fresh_prompt(3)
    eventually(lambda: cluster.lookup(Request(turn)).tokens == 4 * block)
    answer = b.ask(turn, max_tokens=2)
    assert answer.cached == 4 * block
    assert answer == a.ask(turn, max_tokens=2)


def check_look_ahead(cluster, a, b, block):
    """Two prompts differ only in the token after their second block."""
    first = fresh_prompt(2 * block + 5)
    second = [token + (n == 2 * block) for n, token in enumerate(first)]
    saved(cluster, a, first[: block + 1], block)  # so a recurrent model keeps a state there
    saved(cluster, a, first, 2 * block)
    assert b.ask(second, max_tokens=1).cached == block

    (_, ours), (_, theirs) = (b.call(answer_with_pages, p, 2 * block) for p in (first, second))
    differing = [key for key in ours if ours[key] != theirs[key]]
    assert [position for _, _, position in differing] == [1]
    assert ours == a.call(answer_with_pages, first, 2 * block)[1]
