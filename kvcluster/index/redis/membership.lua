-- Every use of one deployment's membership, each as one atomic step that ARGV[1] names.

local records = KEYS[1] -- hash: shard -> its record, without stats
local stats = KEYS[2]   -- hash: shard -> its stats
local lives = KEYS[3]   -- hash: shard -> its incarnation, start and record's fingerprint
local expiry = KEYS[4]  -- sorted set: shard, by when it lapses
local changes = KEYS[5] -- stream: the shards whose records changed; its last id is the epoch

local MAX_CHANGES = 4096
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)

local function note_change(shard)
  redis.call('XADD', changes, 'MAXLEN', '~', MAX_CHANGES, '*', 'shard', shard)
end

local function retire(shard)
  for _, key in ipairs({records, stats, lives}) do redis.call('HDEL', key, shard) end
  redis.call('ZREM', expiry, shard)
  note_change(shard)
end

local function lapsed()
  return redis.call('ZRANGEBYSCORE', expiry, '-inf', now_ms)
end

local function life_of(shard)
  for _, each in ipairs(lapsed()) do retire(each) end
  local packed = redis.call('HGET', lives, shard)
  return packed and cmsgpack.unpack(packed)
end

local function keep_live(shard, life, is_changed, record, its_stats, ttl_ms, keep_s)
  if is_changed then
    redis.call('HSET', records, shard, record)
    redis.call('HSET', lives, shard, cmsgpack.pack(life))
    note_change(shard)
  end
  redis.call('HSET', stats, shard, its_stats)
  redis.call('ZADD', expiry, now_ms + ttl_ms, shard)
  if is_changed or redis.call('TTL', expiry) < keep_s - 10 then
    for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, keep_s) end
  end
  return 1
end

local steps = {}

function steps.join(shard, writer, started, fingerprint, ...)
  local life = life_of(shard)
  if life and tonumber(life.started) > tonumber(started) then return 0 end
  return keep_live(shard, {writer = writer, started = started, fingerprint = fingerprint}, true, ...)
end

-- The record is empty if the shard takes it to be here already.
function steps.heartbeat(shard, writer, started, fingerprint, record, ...)
  local life = life_of(shard)
  local is_whole = redis.call('EXISTS', changes) == 1 and redis.call('HEXISTS', records, shard) == 1
    and redis.call('ZSCORE', expiry, shard) -- Redis may have evicted any one key
  if not (life and is_whole and life.writer == writer) then return 0 end
  local is_changed = life.fingerprint ~= fingerprint
  if is_changed and record == '' then return 0 end
  life.fingerprint = fingerprint
  return keep_live(shard, life, is_changed, record, ...)
end

function steps.withdraw(shard, incarnation)
  local life = life_of(shard)
  if life and string.sub(life.writer, 1, #incarnation) == incarnation then retire(shard) end
end

-- It writes nothing, so it reports lapsed shards as gone before any heartbeat has retired them.
function steps.changes(since)
  local log = since == '' and {} or redis.call('XRANGE', changes, since, '+')
  local is_whole = #log == 0 or log[1][1] ~= since
  local names, seen, found, gone = {}, {}, {}, lapsed()
  if is_whole then
    names = redis.call('ZRANGE', expiry, 0, -1)
    log = redis.call('XREVRANGE', changes, '+', '-', 'COUNT', 1)
  else
    for at = 2, #log do names[at - 1] = log[at][2][2] end
  end
  for _, shard in ipairs(gone) do seen[shard] = true end
  for _, shard in ipairs(names) do
    if not seen[shard] then
      seen[shard] = true
      local record = redis.call('HGET', records, shard)
      table.insert(record and found or gone, record or shard)
    end
  end
  local soonest = redis.call('ZRANGEBYSCORE', expiry, now_ms + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
  local epoch = #log > 0 and log[#log][1] or ''
  return {epoch, is_whole and 1 or 0, found, gone, soonest[2] and soonest[2] - now_ms or 0}
end

return steps[ARGV[1]](unpack(ARGV, 2))
