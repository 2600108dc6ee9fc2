"""The layout of release 0.1.0, with an entry for each block, as the index's baseline.

It sends the commands that that release did, less the check of each batch's number.
"""

import random
from itertools import pairwise
from typing import Any

from benchmarks.filled_index import BATCH_BLOCKS, random_hashes

_HASH_BYTES = 16
_COARSE_PROBES = 32
_PUBLISH = """
local blocks, held, entry, is_stored = KEYS[1], KEYS[2], ARGV[1], ARGV[2] == '+'
local kind = string.sub(entry, 9)
local hashes = {struct.unpack(string.rep('c16', #ARGV[3] / 16), ARGV[3])}
hashes[#hashes] = nil
local function without(entries)
  for at = 1, #entries, #entry do
    if string.sub(entries, at, at + #entry - 1) == entry then
      return string.sub(entries, 1, at - 1) .. string.sub(entries, at + #entry)
    end
  end
  return entries
end
local stored = redis.call('HMGET', blocks, unpack(hashes))
local items, set, emptied, num_set, num_emptied, before, after = {}, {}, {}, 0, 0
for i = 1, #hashes do
  if stored[i] ~= before then
    before = stored[i]
    after = without(before or '') .. (is_stored and entry or '')
  end
  if after == '' then
    num_emptied = num_emptied + 1
    emptied[num_emptied] = hashes[i]
  else
    num_set = num_set + 2
    set[num_set - 1], set[num_set] = hashes[i], after
  end
  items[i] = kind .. hashes[i]
end
if num_set > 0 then redis.call('HSET', blocks, unpack(set)) end
if num_emptied > 0 then redis.call('HDEL', blocks, unpack(emptied)) end
redis.call(is_stored and 'SADD' or 'SREM', held, unpack(items))
"""


class PerBlockIndex:
    """One hash maps each block to its entries, and a set for each shard has that shard's."""

    def __init__(self, client: Any, num_shards: int, num_blocks: int) -> None:
        self._client = client
        self._script = client.register_script(_PUBLISH)
        chance = random.Random(0)
        for number in range(num_blocks // BATCH_BLOCKS):
            self.publish(number % num_shards, random_hashes(chance, BATCH_BLOCKS))

    def publish(
        self, shard: int, chain: list[bytes], first: int = 0, *, is_stored: bool = True
    ) -> None:
        entry = shard.to_bytes(8) + bytes(13)  # an incarnation, a slice tag and a tier
        hashes = b"".join(each[:_HASH_BYTES] for each in chain[first:])
        self._script(["blocks", f"held:{shard}"], [entry, "+" if is_stored else "-", hashes])

    def survey(self, chain: list[bytes], first: int = 0) -> int:
        return sum(map(bool, self._read(chain[first:])))

    def look_up(self, chain: list[bytes]) -> int:
        """It samples the chain, and then reads the blocks between samples that differ."""
        stride = len(chain) // _COARSE_PROBES + 1
        sampled = self._read([*chain[::stride], chain[-1]])
        listed = 0
        for number, (here, after) in enumerate(pairwise(sampled)):
            between = chain[number * stride + 1 : (number + 1) * stride]
            if here:
                listed += 1 + (len(between) if here == after else self.survey(between))
        return listed

    def _read(self, hashes: list[bytes]) -> Any:
        return self._client.hmget("blocks", ["epoch", *(each[:_HASH_BYTES] for each in hashes)])[1:]
