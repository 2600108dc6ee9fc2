-- Every write to one deployment's index, each as one atomic step. ARGV[1] names the step and
-- ARGV[2] is a random token that becomes the epoch if the registry changes.

local blocks = KEYS[1]  -- hash: block hash -> its entries, concatenated; also the field "epoch"
local records = KEYS[2] -- hash: shard -> its record
local terms = KEYS[3]   -- hash: shard -> its incarnation, start, fingerprint and last batch
local expiry = KEYS[4]  -- sorted set: shard, by when it lapses
local retired = KEYS[5] -- set: incarnations whose entries await the sweep
local held = KEYS[6]    -- set: the items of the incarnation in ARGV[3]
local names = KEYS[7]   -- set: the deployments in this Redis

-- An item is slice tag + tier + block hash. An entry is incarnation + slice tag + tier.
local HASH_BYTES = 16
local IDLE_DEPLOYMENT_S = 3600
local incarnation = ARGV[3]

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function new_epoch()
  redis.call('HSET', blocks, 'epoch', ARGV[2])
end

local function term_of(shard)
  local packed = redis.call('HGET', terms, shard)
  return packed and cmsgpack.unpack(packed)
end

local function retire(shard)
  local term = term_of(shard)
  if term then redis.call('SADD', retired, term.incarnation) end
  redis.call('HDEL', terms, shard)
  redis.call('HDEL', records, shard)
  redis.call('ZREM', expiry, shard)
  new_epoch()
end

local function without(entries, entry)
  for at = 1, #entries, #entry do
    if string.sub(entries, at, at + #entry - 1) == entry then
      return string.sub(entries, 1, at - 1) .. string.sub(entries, at + #entry)
    end
  end
  return entries
end

-- `kind` is a slice tag + tier, which these blocks gain or lose.
local function apply(kind, hashes, adding)
  local entry = incarnation .. kind
  local stored = redis.call('HMGET', blocks, unpack(hashes))
  local items, set, emptied, num_set, num_emptied = {}, {}, {}, 0, 0
  local before, after -- neighbouring blocks mostly have the same entries
  for i = 1, #hashes do
    local hash = hashes[i]
    if stored[i] ~= before then
      before = stored[i]
      after = without(before or '', entry) .. (adding and entry or '')
    end
    if after == '' then
      num_emptied = num_emptied + 1
      emptied[num_emptied] = hash
    else
      num_set = num_set + 2
      set[num_set - 1] = hash
      set[num_set] = after
    end
    items[i] = kind .. hash
  end
  if num_set > 0 then redis.call('HSET', blocks, unpack(set)) end
  if num_emptied > 0 then redis.call('HDEL', blocks, unpack(emptied)) end
  redis.call(adding and 'SADD' or 'SREM', held, unpack(items))
end

local function split(joined)
  local hashes = {struct.unpack(string.rep('c' .. HASH_BYTES, #joined / HASH_BYTES), joined)}
  hashes[#hashes] = nil -- where it stopped reading
  return hashes
end

local steps = {}

function steps.heartbeat(shard, started, fingerprint, record, ttl_ms, deployment)
  if redis.call('HEXISTS', blocks, 'epoch') == 0 then
    -- Redis evicted the entries but not the terms: make every shard publish again.
    for _, name in ipairs(redis.call('HKEYS', terms)) do retire(name) end
  end
  if redis.call('SISMEMBER', retired, incarnation) == 1 then return false end
  local now, term = now_ms(), term_of(shard)
  local live = (tonumber(redis.call('ZSCORE', expiry, shard)) or 0) > now
  if term and term.incarnation ~= incarnation then
    if live and tonumber(term.started) > tonumber(started) then return false end
    retire(shard)
    term = false
  end
  if not (term and live and term.fingerprint == fingerprint) then new_epoch() end
  term = {
    incarnation = incarnation, started = started, fingerprint = fingerprint,
    applied = term and term.applied or 0,
  }
  redis.call('HSET', terms, shard, cmsgpack.pack(term))
  redis.call('HSET', records, shard, record)
  redis.call('ZADD', expiry, now + ttl_ms, shard)
  redis.call('SADD', names, deployment)
  -- A deployment that dies whole leaves nobody to sweep it.
  for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, IDLE_DEPLOYMENT_S) end
  return term.applied
end

-- Each change is three arguments: + or -, a kind, and hashes end to end.
function steps.publish(shard, number, ...)
  local term = term_of(shard)
  number = tonumber(number)
  if not term or term.incarnation ~= incarnation then return 0 end
  if number ~= term.applied + 1 then return number == term.applied and 1 or 0 end
  local changes = {...}
  for at = 1, #changes, 3 do apply(changes[at + 1], split(changes[at + 2]), changes[at] == '+') end
  term.applied = number
  redis.call('HSET', terms, shard, cmsgpack.pack(term))
  return 1
end

function steps.withdraw(shard)
  local term = term_of(shard)
  if term and term.incarnation == incarnation then retire(shard) end
end

function steps.retire_lapsed()
  for _, shard in ipairs(redis.call('ZRANGEBYSCORE', expiry, '-inf', now_ms())) do retire(shard) end
  return redis.call('SRANDMEMBER', retired)
end

function steps.purge(count)
  if redis.call('SISMEMBER', retired, incarnation) == 1 then
    local by_kind = {}
    for _, item in ipairs(redis.call('SRANDMEMBER', held, count)) do
      local kind = string.sub(item, 1, -HASH_BYTES - 1)
      by_kind[kind] = by_kind[kind] or {}
      table.insert(by_kind[kind], string.sub(item, -HASH_BYTES))
    end
    for kind, hashes in pairs(by_kind) do apply(kind, hashes, false) end
    if redis.call('EXISTS', held) == 0 then redis.call('SREM', retired, incarnation) end
  end
  return redis.call('SCARD', retired)
end

function steps.forget(deployment)
  if redis.call('EXISTS', terms, retired) == 0 then
    redis.call('UNLINK', blocks, records, expiry)
    redis.call('SREM', names, deployment)
  end
end

return steps[ARGV[1]](unpack(ARGV, 4))
