"""ray_jobs/, each through `ray job submit`, on one deployment that the last test stops."""

import json
import shutil
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import kvcluster
from kvcluster.engines.transformers import attach
from tests.builders import TINY_PAGE_BYTES, checked_load, eventually, saved_prompt
from tests.deploy.commands import KVCLUSTER, incarnations, job, output_of, submit, write_config
from tests.engines.models import build_model, fresh_prompt

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]
NAME = "jobs"


@pytest.fixture(scope="module")
def jobs(ray_cluster, redis_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    shutil.copytree(REPOSITORY / "ray_jobs", folder / "ray_jobs")
    build_model().save_pretrained(folder / "tiny")
    # A busy test machine must not look like an outage.
    timeouts = {"index_s": 5, "call_s": 10, "heartbeat_s": 2}
    settings = {"name": NAME, "model": "tiny", "redis_url": redis_server.url, "timeouts": timeouts}
    write_config(folder, **settings)

    def report(script, *arguments):
        log = submit(ray_cluster, folder, f"ray_jobs/{script}.py", *arguments, "--json")
        [line] = (each for each in log.splitlines() if each.startswith('{"'))
        return json.loads(line)

    def refusal(script, *arguments):
        done = job(ray_cluster, folder, f"ray_jobs/{script}.py", *arguments)
        assert done.returncode != 0
        return done.stdout

    deployed = report("deploy", "config.yaml")
    with kvcluster.connect(NAME, redis_url=redis_server.url) as cluster:
        yield SimpleNamespace(
            folder=folder,
            settings=settings,
            deployed=deployed,
            cluster=cluster,
            report=report,
            refusal=refusal,
        )


def live_actors(ray_cluster):
    token = Path(ray_cluster.ray_variables["RAY_AUTH_TOKEN_PATH"]).read_text()
    url = f"{ray_cluster.started.dashboard_url}/api/v0/actors?detail=1&limit=1000"
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        actors = json.load(response)["data"]["result"]["result"]
    ours = (each for each in actors if each["ray_namespace"] == f"kvcluster.{NAME}")
    return {each["name"].split(".")[0]: each for each in ours if each["state"] == "ALIVE"}


def test_deploying_twice_changes_nothing(jobs, ray_cluster):
    before = live_actors(ray_cluster)
    assert before.keys() == {"supervisor", "node0-cpu0", "node1-cpu0"}
    for shard in jobs.deployed["shards"]:
        actor = before[shard["name"]]
        assert (actor["pid"], actor["node_id"]) == (shard["pid"], shard["node_id"])

    again = jobs.report("deploy", "config.yaml", "--roll")
    assert again["rolled"] == {"changed": [], "shards": []}
    assert incarnations(again) == incarnations(jobs.deployed)
    assert live_actors(ray_cluster)["supervisor"]["pid"] == before["supervisor"]["pid"]


def test_status(jobs):
    assert incarnations(jobs.report("status", "config.yaml")) == incarnations(jobs.cluster.status())


def test_a_warmed_prompt_is_a_hit_for_an_engine(jobs):
    prompt = fresh_prompt(70)
    tokens = prompt[0].tolist()
    lines = [{"prompt": tokens}, {"prompt": tokens[:40]}, {"prompt": tokens[:40], "salt": "a"}]
    (jobs.folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    report = jobs.report("warm", "config.yaml", "prompts.jsonl")
    assert report == {"prompts": 3, "prompt_tokens": 150, "reused_tokens": 32}

    model = AutoModelForCausalLM.from_pretrained(jobs.folder / "tiny")
    with attach(jobs.cluster, model, name="engine", node=1, weights="v1") as engine:
        output = engine.generate(prompt, max_new_tokens=4)
        assert engine.last_reuse.tokens == 64
        assert torch.equal(output, model.generate(prompt, max_new_tokens=4))
        engine.generate(prompt, max_new_tokens=1, salt="a")
        assert engine.last_reuse.tokens == 32


def test_the_benchmark_crosses_each_link_and_leaves_no_page(jobs):
    def total(field):
        return sum(field(shard) for shard in jobs.cluster.status()["shards"])

    before = total(lambda shard: shard["counters"].get("invalidated_pages", 0))
    rows = jobs.report("benchmark", "config.yaml", "--tokens", "64", "--rounds", "2")["shards"]
    links = [(row["name"], row["pulled_by"], row["transport"]) for row in rows]
    assert links == [("node0-cpu0", "node1-cpu0", "tcp"), ("node1-cpu0", "node0-cpu0", "tcp")]
    assert {row["prompt_bytes"] for row in rows} == {4 * TINY_PAGE_BYTES}
    assert all(row[f"{step}_bytes_per_s"] > 0 for row in rows for step in ("save", "load", "pull"))
    # Two prompts of four pages from each shard, on both shards.
    eventually(lambda: total(lambda s: s["counters"].get("invalidated_pages", 0)) == before + 32)


def test_replay(jobs):
    chains = [[1, 2], [1, 2, 3], [4]]
    lines = ({"timestamp": 0, "input_length": 512 * len(c) + 64, "hash_ids": c} for c in chains)
    (jobs.folder / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    report = jobs.report("replay", "trace.jsonl", "--name", NAME, "--shrink-to", "16")
    assert (report["requests"], report["workers"]) == (3, 2)
    assert report["hit_rate"] == pytest.approx(1024 / (6 * 512 + 3 * 64))


def test_doctor_checks_each_node_and_link(jobs, ray_cluster):
    env = ray_cluster.ray_variables
    report = json.loads(
        output_of(*KVCLUSTER, "doctor", jobs.folder / "config.yaml", "--json", env=env)
    )
    passed = {(each["check"], each["where"]) for each in report["checks"] if each["status"] == "ok"}
    assert report["ok"]
    assert passed >= {
        ("ray", "this machine"),
        ("shards", NAME),
        *((check, f"node{n}") for check in ("redis", "shared_memory") for n in (0, 1)),
        *(("link", f"node{n} -> node{m}-cpu0") for n in (0, 1) for m in (0, 1)),
    }


def test_a_new_config_and_version_are_reported_and_then_rolled_out(jobs):
    cluster = jobs.cluster
    workers = [cluster.attach(f"rolled{node}", node=node) for node in (0, 1)]
    prompts = [saved_prompt(worker, 4, seed) for seed, worker in enumerate(workers)]
    before = incarnations(cluster.status())
    write_config(jobs.folder, **jobs.settings, pool={"size": "8MiB", "device": "cpu"})
    # The job's folder comes first on the path of all that it starts, as a newer install would.
    (info := jobs.folder / "kvcluster-99.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kvcluster\nVersion: 99.0\n")

    log = jobs.refusal("deploy", "config.yaml")
    assert "with another pool.size, kvcluster version (" in log
    assert ", not 99.0); run this again with --roll" in log
    assert incarnations(cluster.status()) == before

    state = jobs.report("deploy", "config.yaml", "--roll")
    steps = state["rolled"]["shards"]
    assert [step["shards"] for step in steps] == [["node0-cpu0"], ["node1-cpu0"]]
    assert all(step["moved_bytes"] and not step["left_bytes"] for step in steps)
    assert not set(incarnations(state).values()) & set(before.values())
    assert [(s["pool_bytes"], s["draining"]) for s in state["shards"]] == [(8 << 20, False)] * 2
    for worker in workers:
        for request, kv in prompts:
            assert eventually(lambda w=worker, r=request, kv=kv: checked_load(w, r, kv)) == 64
    assert cluster.invalidate(salt=prompts[0][0].salt) >= 4  # through the new supervisor


def test_down(jobs, ray_cluster, redis_server):
    assert jobs.report("down", "config.yaml") == {"name": NAME, "stopped": True}
    eventually(lambda: not live_actors(ray_cluster))
    assert redis_server.client.keys(f"kvcluster:*:{NAME}:blocks:*") == []
