import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from kvcluster.errors import DeviceStuckError, TransferError, UnavailableError
from kvcluster.store.records import POOL
from tests.builders import eventually
from tests.transport.simulated_nccl import HOST, PAGE, PAGES


@pytest.fixture(params=["puller first", "owner first"])
def pair(request, world):
    """A puller and an owner, in either of the orders in which their lanes are claimed."""
    shards = [world.shard(), world.shard()]
    return shards if request.param == "puller first" else shards[::-1]


def failure(puller, owner, **options):
    with pytest.raises(TransferError) as caught:
        puller.pull(owner, **options)
    return caught.value.reason


def nothing_is_posted(shard):
    return not any(end.posted for end in shard.device.ends)


def refuse():
    raise RuntimeError("unhandled system error")


def test_the_first_pull_is_left_to_tcp_and_one_join_serves_both_directions(pair):
    puller, owner = pair
    assert not puller.pull(owner)
    puller.link_to(owner)
    assert owner.pull(puller)
    assert puller.count("nccl_joins") == owner.count("nccl_joins") == 1


def test_neighbouring_pages_travel_as_one_piece(pair):
    puller, owner = pair
    puller.link_to(owner)
    assert puller.pull(owner, slots=(2, 3, 4, 9, 10), into=(20, 21, 22, 23, 30))
    assert [size for _, size in owner.device.posts[-1]] == [3 * PAGE, PAGE, PAGE]


@pytest.mark.parametrize(
    "routes",
    [[(0, 1), (1, 0)], [(0, 1), (1, 2), (2, 0)], [(0, 1)] * 4, [(0, 1), (1, 0), (2, 1), (0, 2)]],
    ids=["mutual", "ring", "equal sizes on one link", "mixed"],
)
def test_concurrent_joins_and_pulls_all_finish_and_never_swap(world, routes):
    shards = [world.shard() for _ in range(3)]

    def pull_often(number):
        puller, owner = (shards[each] for each in routes[number])
        choices, into = random.Random(number), range(PAGES + 3 * number, PAGES + 3 * number + 3)
        for _ in range(30):
            slots, tiers = choices.sample(range(PAGES), 3), choices.choices([POOL, HOST], k=2)
            eventually(partial(puller.pull, owner, slots, into, tiers))

    with ThreadPoolExecutor(len(routes)) as threads:
        list(threads.map(pull_often, range(len(routes))))
    assert [shard.count("nccl_aborts") for shard in shards] == [0, 0, 0]


def test_nothing_is_posted_while_the_owner_is_busy(world):
    puller, owner = world.shard(), world.shard(claim_wait_s=0.01)
    puller.link_to(owner)
    posts = len(puller.device.posts)
    assert owner.links.claim(b"other", b"third", 0) == b""
    assert not puller.pull(owner)
    assert len(puller.device.posts) == posts
    owner.links.unclaim(b"other")
    assert puller.pull(owner)


@pytest.mark.parametrize("step", ["asked to claim", "asked to join"])
def test_a_peer_that_dies_before_the_join_leaves_the_lane_free(world, pair, step):
    puller, owner = pair
    owner.device.hooks[step] = owner.die
    assert not puller.pull(owner)
    eventually(lambda: puller.count("nccl_failed_joins"))
    assert not puller.device.ends
    puller.link_to(world.shard())


def test_a_join_that_fails_at_one_end_is_made_again(pair):
    puller, owner = pair
    owner.device.hooks["warm_up"] = refuse
    puller.link_to(owner)
    assert owner.count("nccl_failed_joins") == 1
    assert puller.count("nccl_aborts") == 1


def test_a_peer_that_dies_in_the_join_leaves_that_shard_on_tcp_and_others_alone(world, pair):
    puller, owner = pair
    third, fourth = world.shard(), world.shard()
    puller.link_to(third)
    owner.device.hooks["join"] = lambda: (owner.die(), refuse())
    assert not puller.pull(owner)
    eventually(lambda: len(puller.device.ends) == 2)

    assert not puller.pull(third)
    assert not third.pull(puller)
    third.link_to(fourth)


@pytest.mark.parametrize("step", ["asked to claim", "asked to send"])
def test_an_owner_that_dies_before_it_sends_fails_only_that_pull(world, pair, step):
    puller, owner = pair
    puller.link_to(owner)
    owner.device.hooks[step] = owner.die
    with pytest.raises((TransferError, UnavailableError)):
        puller.pull(owner)
    assert nothing_is_posted(puller)
    puller.link_to(world.shard())


@pytest.mark.parametrize("victim", [0, 1], ids=["puller", "owner"])
def test_a_death_in_mid_transfer_aborts_the_survivor_and_frees_it(world, pair, victim):
    puller, owner = pair
    survivor = pair[1 - victim]
    puller.link_to(owner)
    world.stalled = True
    with ThreadPoolExecutor() as threads:
        outcome = threads.submit(failure, puller, owner)
        eventually(lambda: not nothing_is_posted(puller) and not nothing_is_posted(owner))
        pair[victim].die()
        eventually(lambda: survivor.count("nccl_aborts"))
        survivor.die()  # lets the victim's threads, which a real death would end, finish
        assert outcome.result() == "nccl"
    survivor.device.dead = world.stalled = False
    assert nothing_is_posted(survivor)
    survivor.link_to(world.shard())


def test_a_missed_deadline_aborts_both_ends_and_the_link_is_rebuilt(world, pair):
    puller, owner = pair
    puller.link_to(owner)
    world.stalled, ended = True, list(owner.tickets.ended)
    assert failure(puller, owner, timeout_s=0.05) == "nccl"
    assert nothing_is_posted(puller)
    assert puller.links.num_links == owner.links.num_links == 0
    assert owner.tickets.ended == ended  # so that TCP can still read the range
    world.stalled = False
    puller.link_to(owner)
    assert puller.count("nccl_joins") == 2


def test_a_refused_ticket_cancels_the_receive_and_the_other_end_learns_of_it(pair):
    def refuse_ticket():
        raise TransferError("the owner refused the ticket", "ticket")

    puller, owner = pair
    puller.link_to(owner)
    owner.device.hooks["asked to send"] = refuse_ticket
    assert failure(puller, owner) == "nccl"
    assert nothing_is_posted(puller)
    assert not owner.pull(puller)
    owner.link_to(puller)
    assert owner.count("nccl_aborts") == 1


@pytest.mark.parametrize("tier", [POOL, HOST])
def test_a_flipped_bit_fails_the_pull_and_keeps_the_link(world, pair, tier):
    puller, owner = pair
    puller.link_to(owner)
    world.corrupting = True
    assert failure(puller, owner, tiers=(tier, tier)) == "checksum"
    world.corrupting = False
    assert puller.pull(owner)


@pytest.mark.parametrize("hangs", [True, False], ids=["hangs", "raises"])
def test_an_abort_that_fails_condemns_the_destination(world, hangs):
    puller, owner = world.shard(abort_s=0.05 if hangs else 30), world.shard()
    puller.link_to(owner)
    puller.device.hooks["abort"] = world.ended.wait if hangs else refuse
    world.stalled = True
    with pytest.raises(DeviceStuckError):
        puller.pull(owner, timeout_s=0.05)


def test_a_shard_with_all_its_links_makes_none_for_a_quiet_peer_until_one_is_pruned(world):
    full, first, second = world.shard(max_links=1), world.shard(), world.shard()
    full.link_to(first)
    assert not full.pull(second)
    assert not second.calls

    eventually(lambda: second.pull(full) or full.calls.count("join") >= 3)
    assert not second.device.ends
    assert len(second.device.ids) == 1

    eventually(lambda: full.links.prune([second.incarnation]) or full.device.ends[0].aborted)
    second.link_to(full)
    assert full.links.num_links == 1
