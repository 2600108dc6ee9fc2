"""The router's estimate written for one worker at a time, as an oracle for the one in bulk."""

from dataclasses import dataclass
from statistics import geometric_mean

from kvcluster import Route
from kvcluster.client.search import Found
from kvcluster.index.interface import TierKind, disk_of
from kvcluster.routing.pull_cost import MIN_TIMED_BYTES, Missing, Puller, pull_cost
from kvcluster.routing.recent import sample_blocks
from kvcluster.routing.speeds import Speeds, levelled, should_pull


@dataclass
class Holding:
    cached: int = 0
    pool: int = 0
    local: int = 0
    bytes_per_token: float = 0.0
    link_speed: float = Speeds().link_bytes_per_s


class PlainRouter:
    def __init__(self, clock):
        self._clock = clock
        self._reported, self._clears_at, self._turns = {}, {}, {}
        self._sent = []

    def route(self, members, findings, num_tokens, names, loads, selection):
        now, workers = self._clock(), eligible(members, names, selection)
        speeds = (members.prefill_speed(each.name) for each in workers)
        known = levelled({w.name: speed for w, speed in zip(workers, speeds, strict=True) if speed})
        usual = geometric_mean(known.values()) if known else Speeds().prefill_tokens_per_s
        ranked = []
        for worker in workers:
            name, speed, found = (
                worker.name,
                known.get(worker.name, usual),
                findings[worker.profile],
            )
            queued = self._queued(name, loads.get(name), speed, now)
            held, prefix, engine, reason = Holding(), {}, 0, str(found)
            if isinstance(found, Found):
                slicings = filter(None, (found.own, found))
                options = (holding(members, worker, each, speed) for each in slicings)
                held = max(options, key=lambda each: each.cached)
                prefix, engine, reason = prefix_of(found), engine_tokens(worker, found), None
            coming = [
                (to, max((prefix[each] for each in hashes if each in prefix), default=0))
                for to, hashes, until in self._sent
                if until > now
            ]
            local = max(held.local, engine, *(tokens for to, tokens in coming if to == name))
            remote = max(0, held.cached - local)
            link = Speeds(prefill_tokens_per_s=speed, link_bytes_per_s=held.link_speed)
            pulled = remote if should_pull(remote, remote * held.bytes_per_token, link) else 0
            repeated = max([0, *(tokens - local - remote for _, tokens in coming)])
            from_host = max(0, held.local - max(held.pool, engine))
            computed = num_tokens - local - pulled
            times = (
                queued / speed,
                held.bytes_per_token
                * (from_host / link.host_bytes_per_s + pulled / held.link_speed),
                computed / speed,
            )
            ms = [f"{seconds * 1000:.0f} ms" for seconds in (sum(times), *times, repeated / speed)]
            text = (
                f"first token in {ms[0]}: {ms[1]} behind {queued} queued tokens, {ms[2]} to load "
                f"{local} local tokens and {pulled} from peers or disks, {ms[3]} to compute "
                f"{computed}"
                + f", of which {ms[4]} repeat a request just routed elsewhere" * bool(repeated)
                + f"; {engine} of the local tokens are in the engine's own cache" * bool(engine)
            )
            route = Route(
                worker=name,
                endpoint=worker.endpoint,
                labels=worker.labels,
                queued_tokens=queued,
                local_tokens=local,
                pulled_tokens=pulled,
                prefill_tokens=computed,
                queue_s=times[0],
                transfer_s=times[1],
                prefill_s=times[2],
                explanation=text,
                reason=reason,
            )
            key = route.ttft_s + repeated / speed, -engine, self._turns.get(name, 0)
            ranked.append((key, route, prefix))
        ranked.sort(key=lambda each: each[0])
        for _, best, prefix in ranked[:1]:
            name = best.worker
            self._reported.setdefault(name, loads.get(name))
            self._clears_at[name] = max(self._clears_at.get(name, now), now) + best.prefill_s
            self._sent.append((name, list(prefix), now + best.ttft_s + 5))
            self._turns[name] = len(self._sent)
        return [route for _, route, _ in ranked]

    def _queued(self, name, load, speed, now):
        if name in self._reported and load not in (None, self._reported[name]):
            self._reported[name], self._clears_at[name] = load, now
        return (load or 0) + round(max(0, self._clears_at.get(name, now) - now) * speed)


def eligible(members, names, selection):
    asked = [
        each
        for each in members.workers.values()
        if (names is None or each.name in names)
        and selection.matches(each.profile, each.labels)
        and not each.ranks[0][1].is_starting
    ]
    staying = [w for w in asked if not any(members.shards[s].draining for s, _ in w.ranks)]
    return staying or asked


def prefix_of(found):
    blocks, size = (
        sample_blocks(found.hashes.num_loadable_blocks),
        found.profile.namespace.block_size,
    )
    return dict(zip(found.hashes.at(blocks), ((each + 1) * size for each in blocks), strict=True))


def engine_tokens(worker, found):
    blocks = max(
        (found.own or found).engine_blocks.get(rank.cache_tag, 0) for _, rank in worker.ranks
    )
    return blocks * worker.profile.namespace.block_size


def holding(members, worker, found, prefill_speed):
    own, home = {shard for shard, _ in worker.ranks}, members.shards[worker.ranks[0][0]]
    size, page_bytes = worker.profile.namespace.block_size, found.profile.page_bytes
    local = found.hit(lambda entry: entry.holder in own)
    pool = found.hit(lambda entry: entry.holder in own and entry.tier != TierKind.HOST)
    hit = found.hit(lambda entry: home.pull != "never" or entry.incarnation in own)
    held = Holding(hit * size, pool * size, local * size)
    missing = [
        Missing(tag, len(blocks) * page_bytes[tag], holders)
        for tag in found.tails
        for blocks, entries in found.needs(hit, tag)
        if hit > local and own.isdisjoint(holders := frozenset(each.holder for each in entries))
    ]
    ranks = [
        Puller(loaded_by(rank, found.profile), members.shards[at].link_speeds, disk_of(at))
        for at, rank in worker.ranks
    ]
    seconds, num_bytes = pull_cost(missing, ranks, members.link_names)
    if num_bytes:
        num_tokens = (hit - local) * size
        is_weighed = home.pull == "auto" and members.prefill_speed(worker.name)
        if not is_weighed or num_bytes < MIN_TIMED_BYTES:
            seconds = min(seconds, 0.99 * num_tokens / prefill_speed)
        held.link_speed, held.bytes_per_token = num_bytes / seconds, num_bytes / num_tokens
    else:
        tags, tails = worker.ranks[0][1].slice_tags, dict(worker.profile.slices)
        growing = (p for p in worker.profile.pages if p.tag in tags and tails[p.tag] is None)
        held.bytes_per_token = sum(each.page_bytes for each in growing) / size
    return held


def loaded_by(rank, source):
    if source == rank.profile:
        return rank.slice_tags
    return [each.tag for each in source.sources_of(rank.profile, rank.slice_tags)]
