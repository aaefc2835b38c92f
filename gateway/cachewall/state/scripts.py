"""The Lua that Redis runs atomically. Every key starts with `cachewall:`.

| Key | Holds |
|---|---|
| `meta` | Hash: `version`, `epoch`, and `changes:COLLECTION` |
| `days`, `usage:DAY` | Set of days; hash of `TENANT MODEL COLUMN` to its sum |
| `writer:ID`, `writer:ID:DAY` | A process's sequence; hash of what it has added, so that nothing is added twice |
| `spent:DAY`, `spent:MONTH` | Hash of tenant to quota tokens |
| `requests` | Sorted set of records by the time that they ended |
| `rate:TENANT`, `slots:TENANT` | Hash of the two debts and their time; sorted set of `ID:TOKENS` by expiry |
| `documents:COLLECTION`, `lease` | Hash; the holder |
"""

PREFIX = "cachewall:"

_COMMON = f"""
local P = '{PREFIX}'
local KEEP = 35 * 86400
local function whole(number) return string.format('%.0f', number) end
local function clock()
    local time = redis.call('TIME')
    return time[1] + time[2] / 1e6
end

-- Raise what a writer has added under `field` to `total`, and return by how much.
local function advance(writer, day, field, total)
    local key = P .. 'writer:' .. writer .. ':' .. day
    local more = tonumber(total) - tonumber(redis.call('HGET', key, field) or 0)
    if more <= 0 then return nil end
    redis.call('HSET', key, field, total)
    redis.call('EXPIRE', key, KEEP)
    return whole(more)
end

local function spend(writer, day, tenant, model, total)
    local more = advance(writer, day, tenant .. ' ' .. model .. ' spent', total)
    if not more then return end
    for _, period in ipairs({{day, string.sub(day, 1, 7)}}) do
        redis.call('HINCRBY', P .. 'spent:' .. period, tenant, more)
        redis.call('EXPIRE', P .. 'spent:' .. period, KEEP)
    end
end

-- The two debts, drained up to now. A limit of 0 is none.
local function debts(tenant, now, per_minute, tokens_per_minute)
    local stored = redis.call('HMGET', P .. 'rate:' .. tenant, 'requests', 'tokens', 'at')
    local minutes = math.max(0, now - (stored[3] or now)) / 60
    local function drained(debt, limit) return limit > 0 and math.max(0, (debt or 0) - minutes * limit) or 0 end
    return drained(stored[1], per_minute), drained(stored[2], tokens_per_minute)
end

local function owe(tenant, now, requests, tokens)
    redis.call('HSET', P .. 'rate:' .. tenant, 'requests', requests, 'tokens', math.max(0, tokens), 'at', now)
    redis.call('EXPIRE', P .. 'rate:' .. tenant, 86400)
end
"""

WRITE_LEDGER = f"""{_COMMON}
local writer, sequence, totals = ARGV[1], tonumber(ARGV[2]), cjson.decode(ARGV[3])
local before = tonumber(redis.call('GET', P .. 'writer:' .. writer) or 0)
redis.call('SET', P .. 'writer:' .. writer, math.max(before, sequence), 'EX', KEEP)
for _, row in ipairs(totals) do
    local day, tenant, model, counts = unpack(row)
    redis.call('SADD', P .. 'days', day)
    for column, total in pairs(counts) do
        local field = tenant .. ' ' .. model .. ' ' .. column
        local more = advance(writer, day, field, total)
        if more then redis.call('HINCRBY', P .. 'usage:' .. day, field, more) end
    end
    spend(writer, day, tenant, model, counts.quota_tokens or 0)
end
for i = 6, #ARGV, 2 do redis.call('ZADD', P .. 'requests', ARGV[i], ARGV[i + 1]) end
redis.call('ZREMRANGEBYSCORE', P .. 'requests', '-inf', '(' .. ARGV[4])
redis.call('ZREMRANGEBYRANK', P .. 'requests', 0, whole(-1 - ARGV[5]))
return before
"""

# The same tests as `quota.refusal`, which then says why.
ADMIT = f"""{_COMMON}
local tenant, slot, day = ARGV[1], ARGV[2], ARGV[3]
local prompt, reserve, slot_seconds, per_minute, tokens_per_minute, concurrency, per_day, per_month =
    unpack(cjson.decode(ARGV[4]))
local now, slots = clock(), P .. 'slots:' .. tenant
local requests, tokens = debts(tenant, now, per_minute, tokens_per_minute)
redis.call('ZREMRANGEBYSCORE', slots, '-inf', now)
local running, reserved, today, this_month = redis.call('ZCARD', slots), 0, 0, 0
if per_day > 0 or per_month > 0 then
    for _, other in ipairs(redis.call('ZRANGE', slots, 0, -1)) do reserved = reserved + string.match(other, '%d+$') end
    today = tonumber(redis.call('HGET', P .. 'spent:' .. day, tenant) or 0)
    this_month = tonumber(redis.call('HGET', P .. 'spent:' .. string.sub(day, 1, 7), tenant) or 0)
end
local function fits(used, limit) return limit == 0 or used <= limit end
if fits(requests + 1, per_minute) and fits(tokens + reserve, tokens_per_minute) and fits(running + 1, concurrency)
    and fits(today + reserved + prompt, per_day) and fits(this_month + reserved + prompt, per_month) then
    if per_minute > 0 or tokens_per_minute > 0 then owe(tenant, now, requests + 1, tokens + reserve) end
    redis.call('ZADD', slots, now + slot_seconds, slot)
    redis.call('EXPIRE', slots, 3600)
end
return string.format('[%.17g,%.17g,%.0f,%.0f,%.0f,%.0f]', requests, tokens, running, reserved, today, this_month)
"""

SETTLE = f"""{_COMMON}
local tenant, slot, day, writer, model, total = unpack(ARGV, 1, 6)
local more, per_minute, tokens_per_minute = unpack(cjson.decode(ARGV[7]))
if redis.call('ZREM', P .. 'slots:' .. tenant, slot) == 1 and tokens_per_minute > 0 then
    local now = clock()
    local requests, tokens = debts(tenant, now, per_minute, tokens_per_minute)
    owe(tenant, now, requests, tokens + more)
end
spend(writer, day, tenant, model, total)
"""

KEEP_SLOTS = f"""{_COMMON}
local expiry = clock() + ARGV[1]
for _, pair in ipairs(cjson.decode(ARGV[2])) do
    redis.call('ZADD', P .. 'slots:' .. pair[1], expiry, pair[2])
    redis.call('EXPIRE', P .. 'slots:' .. pair[1], 3600)
end
for _, pair in ipairs(cjson.decode(ARGV[3])) do redis.call('ZREM', P .. 'slots:' .. pair[1], pair[2]) end
"""

HOLD_LEASE = f"""
local key, holder = '{PREFIX}lease', ARGV[1]
if (redis.call('GET', key) or holder) ~= holder then return 0 end
if ARGV[2] == '0' then redis.call('DEL', key) else redis.call('SET', key, holder, 'PX', ARGV[2]) end
return 1
"""

WRITE_DOCUMENTS = f"""
local key, deleted = '{PREFIX}documents:' .. ARGV[1], tonumber(ARGV[2])
for i = 3 + deleted, #ARGV, 2 do redis.call('HSET', key, ARGV[i], ARGV[i + 1]) end
for i = 3, 2 + deleted do redis.call('HDEL', key, ARGV[i]) end
redis.call('HINCRBY', '{PREFIX}meta', 'changes:' .. ARGV[1], 1)
"""
