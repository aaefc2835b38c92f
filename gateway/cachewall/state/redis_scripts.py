"""The Lua scripts that Redis runs atomically, and the keys that they use. Every key starts with `cachewall:`.

| Key | Holds |
|---|---|
| `meta` | Hash: `version`, `epoch`, and `changes:COLLECTION` |
| `days`, `usage:DAY` | Set of days; hash of `TENANT MODEL COLUMN` to its sum |
| `writer:ID`, `writer:ID:DAY` | A process's sequence; hash of what it has added, so that nothing is added twice |
| `spent:DAY`, `spent:MONTH` | Hash of tenant to quota tokens |
| `tallies:DAY:TENANT`, `tallied:DAY` | Hash of a writer and a tally's key to that tally, both JSON; set of tenants |
| `cost:DAY`, `cost:MONTH` | Hash of tenant to the nanos that its budgets in money were charged |
| `requests` | Sorted set of records by the time that they ended |
| `rate:TENANT`, `slots:TENANT` | Hash of the two debts and their time; sorted set of `ID:NANOS:TOKENS` by expiry |
| `documents:COLLECTION`, `lease` | Hash of key to JSON; the holder |
| `changes`, `added:KEY` | List of the changes to managed tenants; a sign that a document has been added once |
| `prefixes` | Sorted set of `ENTRY` by its earliest time, and of `ENTRY+` by its second |

In a script's arguments, a limit of 0 means that there is none.
"""

PREFIX = "cachewall:"

_PRELUDE = f"local PREFIX = '{PREFIX}'\n"

_HELPERS = """
local LEDGER_TTL_S = 35 * 86400
local RATE_TTL_S = 86400
local SLOTS_TTL_S = 3600

-- Format a number as plain digits, never with an exponent.
local function integer(number)
    return string.format('%.0f', number)
end

local function clock()
    local time = redis.call('TIME')
    return time[1] + time[2] / 1e6
end

local function month_of(day)
    return string.sub(day, 1, 7)
end

-- Raise what a writer has added under `field` to `total`. Returns the increase, or nil if there is none.
local function raise_total(writer, day, field, total)
    local key = PREFIX .. 'writer:' .. writer .. ':' .. day
    local previous = redis.call('HGET', key, field) or 0
    local increase = tonumber(total) - tonumber(previous)
    if increase <= 0 then return nil end
    redis.call('HSET', key, field, total)
    redis.call('EXPIRE', key, LEDGER_TTL_S)
    return integer(increase)
end

-- Charge the day's and the month's budgets with the part of a writer's total that they do not have yet.
local function charge(budget, writer, day, tenant, field, total)
    local increase = raise_total(writer, day, field, total)
    if not increase then return end
    for _, period in ipairs({day, month_of(day)}) do
        redis.call('HINCRBY', PREFIX .. budget .. ':' .. period, tenant, increase)
        redis.call('EXPIRE', PREFIX .. budget .. ':' .. period, LEDGER_TTL_S)
    end
end

local function spend(writer, day, tenant, model, total)
    charge('spent', writer, day, tenant, tenant .. ' ' .. model .. ' spent', total)
end

-- Return what a tenant's budgets in `spent` tokens, or in `cost`, have been charged in a day and in its month.
local function read_budget(budget, day, tenant)
    local today = redis.call('HGET', PREFIX .. budget .. ':' .. day, tenant)
    local this_month = redis.call('HGET', PREFIX .. budget .. ':' .. month_of(day), tenant)
    return tonumber(today or 0), tonumber(this_month or 0)
end

local function drained(debt, limit_per_minute, minutes)
    if limit_per_minute == 0 then return 0 end
    return math.max(0, debt - minutes * limit_per_minute)
end

-- Return a tenant's request debt and token debt, drained up to now.
local function read_debts(tenant, now, requests_per_minute, tokens_per_minute)
    local stored = redis.call('HMGET', PREFIX .. 'rate:' .. tenant, 'requests', 'tokens', 'at')
    local request_debt = stored[1] or 0
    local token_debt = stored[2] or 0
    local drained_at = stored[3] or now
    local minutes = math.max(0, now - drained_at) / 60
    return drained(request_debt, requests_per_minute, minutes), drained(token_debt, tokens_per_minute, minutes)
end

local function write_debts(tenant, now, request_debt, token_debt)
    local key = PREFIX .. 'rate:' .. tenant
    redis.call('HSET', key, 'requests', request_debt, 'tokens', math.max(0, token_debt), 'at', now)
    redis.call('EXPIRE', key, RATE_TTL_S)
end

local function put_slot(tenant, slot, expiry)
    local key = PREFIX .. 'slots:' .. tenant
    redis.call('ZADD', key, expiry, slot)
    redis.call('EXPIRE', key, SLOTS_TTL_S)
end
"""


def _script(body: str) -> str:
    return _PRELUDE + _HELPERS + body


# Stores a batch, and returns the sequence that its writer had stored before.
# After the seven named arguments, each record comes as two: the time that it ended, and its JSON.
WRITE_LEDGER = _script("""
local writer, sequence, totals_json, oldest_kept, max_records, tallies_json, tally_ttl_s = unpack(ARGV, 1, 7)

local writer_key = PREFIX .. 'writer:' .. writer
local stored_sequence = tonumber(redis.call('GET', writer_key) or 0)
redis.call('SET', writer_key, math.max(stored_sequence, tonumber(sequence)), 'EX', LEDGER_TTL_S)

for _, row in ipairs(cjson.decode(totals_json)) do
    local day, tenant, model, counts = unpack(row)
    redis.call('SADD', PREFIX .. 'days', day)
    for column, total in pairs(counts) do
        local field = tenant .. ' ' .. model .. ' ' .. column
        local increase = raise_total(writer, day, field, total)
        if increase then
            redis.call('HINCRBY', PREFIX .. 'usage:' .. day, field, increase)
        end
    end
    spend(writer, day, tenant, model, counts.quota_tokens or 0)
end

for _, row in ipairs(cjson.decode(tallies_json)) do
    local day, tenant, field, tally, requests, budget_nanos = unpack(row)
    local key = PREFIX .. 'tallies:' .. day .. ':' .. tenant
    local stored = redis.call('HGET', key, field)
    if not stored or tonumber(string.match(stored, '%d+')) < requests then  -- Its first number counts the requests.
        redis.call('HSET', key, field, tally)
    end
    if not stored then
        redis.call('EXPIRE', key, tally_ttl_s)
        redis.call('SADD', PREFIX .. 'tallied:' .. day, tenant)
        redis.call('EXPIRE', PREFIX .. 'tallied:' .. day, tally_ttl_s)
    end
    if budget_nanos ~= '0' then charge('cost', writer, day, tenant, field, budget_nanos) end
end

local requests_key = PREFIX .. 'requests'
for i = 8, #ARGV, 2 do
    redis.call('ZADD', requests_key, ARGV[i], ARGV[i + 1])
end
redis.call('ZREMRANGEBYSCORE', requests_key, '-inf', '(' .. oldest_kept)
redis.call('ZREMRANGEBYRANK', requests_key, 0, integer(-1 - max_records))
return stored_sequence
""")

# Takes a reservation if it fits, and returns the `QuotaUsage` from before it as JSON.
# It must make the same tests as `quota.check_limits`, which then says why a request was refused.
# With a `replaced_slot`, the request is running already, and only its tokens are tested and added.
ADMIT = _script("""
local tenant, slot, day, numbers_json, replaced_slot = unpack(ARGV)
local is_new = replaced_slot == ''
local prompt_tokens, tokens, slot_seconds,
    requests_per_minute, tokens_per_minute, concurrency, tokens_per_day, tokens_per_month,
    prompt_nanos, nanos_per_day, nanos_per_month =
    unpack(cjson.decode(numbers_json))

local now = clock()
local request_debt, token_debt = read_debts(tenant, now, requests_per_minute, tokens_per_minute)

local slots_key = PREFIX .. 'slots:' .. tenant
redis.call('ZREMRANGEBYSCORE', slots_key, '-inf', now)
local running = redis.call('ZCARD', slots_key)

local reserved_tokens = 0
local tokens_today = 0
local tokens_this_month = 0
if tokens_per_day > 0 or tokens_per_month > 0 then
    for _, running_slot in ipairs(redis.call('ZRANGE', slots_key, 0, -1)) do
        reserved_tokens = reserved_tokens + string.match(running_slot, '%d+$')
    end
    tokens_today, tokens_this_month = read_budget('spent', day, tenant)
end

local reserved_nanos = 0
local nanos_today = 0
local nanos_this_month = 0
if nanos_per_day > 0 or nanos_per_month > 0 then
    for _, running_slot in ipairs(redis.call('ZRANGE', slots_key, 0, -1)) do
        reserved_nanos = reserved_nanos + (string.match(running_slot, ':(%d+):%d+$') or 0)
    end
    nanos_today, nanos_this_month = read_budget('cost', day, tenant)
end

local function fits(used, limit)
    return limit == 0 or used <= limit
end

local request_fits = fits(request_debt + 1, requests_per_minute) and fits(running + 1, concurrency)
local admitted = (request_fits or not is_new)
    and fits(token_debt + tokens, tokens_per_minute)
    and fits(tokens_today + reserved_tokens + prompt_tokens, tokens_per_day)
    and fits(tokens_this_month + reserved_tokens + prompt_tokens, tokens_per_month)
    and fits(nanos_today + reserved_nanos + prompt_nanos, nanos_per_day)
    and fits(nanos_this_month + reserved_nanos + prompt_nanos, nanos_per_month)
if admitted then
    if requests_per_minute > 0 or tokens_per_minute > 0 then
        write_debts(tenant, now, request_debt + (is_new and 1 or 0), token_debt + tokens)
    end
    if not is_new then redis.call('ZREM', slots_key, replaced_slot) end
    put_slot(tenant, slot, now + slot_seconds)
end
return string.format('[%.17g,%.17g,%.0f,%.0f,%.0f,%.0f,%.0f,%.0f,%.0f]',
    request_debt, token_debt, running, reserved_tokens, tokens_today, tokens_this_month,
    reserved_nanos, nanos_today, nanos_this_month)
""")

# Frees a slot, corrects the token debt by what the request used beyond its reservation, and charges the budgets.
# With a tally, it returns the nanos that the tenant has spent in the day and in the month.
SETTLE = _script("""
local tenant, slot, day, writer, model, writer_total, numbers_json, tally_field, tally_nanos = unpack(ARGV)
local extra_tokens, requests_per_minute, tokens_per_minute = unpack(cjson.decode(numbers_json))

local had_slot = redis.call('ZREM', PREFIX .. 'slots:' .. tenant, slot) == 1
if had_slot and tokens_per_minute > 0 then
    local now = clock()
    local request_debt, token_debt = read_debts(tenant, now, requests_per_minute, tokens_per_minute)
    write_debts(tenant, now, request_debt, token_debt + extra_tokens)
end
spend(writer, day, tenant, model, writer_total)
if not tally_field then return {0, 0} end
charge('cost', writer, day, tenant, tally_field, tally_nanos)
return {read_budget('cost', day, tenant)}
""")

# Renews some slots and frees others. Each list is JSON, with a tenant and a slot in each entry.
UPDATE_SLOTS = _script("""
local slot_seconds, renew_json, free_json = unpack(ARGV)

local expiry = clock() + slot_seconds
for _, entry in ipairs(cjson.decode(renew_json)) do
    local tenant, slot = unpack(entry)
    put_slot(tenant, slot, expiry)
end
for _, entry in ipairs(cjson.decode(free_json)) do
    local tenant, slot = unpack(entry)
    redis.call('ZREM', PREFIX .. 'slots:' .. tenant, slot)
end
""")

# Takes, extends or gives up the lease. Returns 0 if another process holds it, and otherwise 1.
HOLD_LEASE = _script("""
local holder, milliseconds = unpack(ARGV)

local key = PREFIX .. 'lease'
local current_holder = redis.call('GET', key)
if current_holder and current_holder ~= holder then return 0 end
if milliseconds == '0' then
    redis.call('DEL', key)
else
    redis.call('SET', key, holder, 'PX', milliseconds)
end
return 1
""")

# Changes a collection. After the two named arguments come the keys to delete, and then pairs of a key and its JSON.
WRITE_DOCUMENTS = _script("""
local collection, delete_count = unpack(ARGV, 1, 2)

local key = PREFIX .. 'documents:' .. collection
local first_pair = 3 + delete_count
for i = first_pair, #ARGV, 2 do
    redis.call('HSET', key, ARGV[i], ARGV[i + 1])
end
for i = 3, first_pair - 1 do
    redis.call('HDEL', key, ARGV[i])
end
redis.call('HINCRBY', PREFIX .. 'meta', 'changes:' .. collection, 1)
""")

# Replaces one document if it is as expected. Returns 1 if so, and otherwise 0. An empty text stands for none.
SWAP_DOCUMENT = _script("""
local collection, field, expected, value = unpack(ARGV)

local key = PREFIX .. 'documents:' .. collection
if (redis.call('HGET', key, field) or '') ~= expected then return 0 end
if value == '' then
    redis.call('HDEL', key, field)
else
    redis.call('HSET', key, field, value)
end
return 1
""")

# Adds documents whose keys are new. After the collection come pairs of a key and its JSON.
ADD_DOCUMENTS_ONCE = _script("""
for i = 2, #ARGV, 2 do
    if redis.call('SET', PREFIX .. 'added:' .. ARGV[i], 1, 'NX', 'EX', LEDGER_TTL_S) then
        redis.call('HSET', PREFIX .. 'documents:' .. ARGV[1], ARGV[i], ARGV[i + 1])
    end
end
""")

# Replaces managed tenants and logs that, if every record is as expected. Returns 1 if so, and otherwise 0.
# Each tenant comes as four arguments: its name, the expected record, the new one, and the entry for the log.
WRITE_TENANTS = _script("""
local key = PREFIX .. 'documents:tenants'
for i = 1, #ARGV, 4 do
    if (redis.call('HGET', key, ARGV[i]) or '') ~= ARGV[i + 1] then return 0 end
end
for i = 1, #ARGV, 4 do
    redis.call('HSET', key, ARGV[i], ARGV[i + 2])
    redis.call('RPUSH', PREFIX .. 'changes', ARGV[i + 3])
end
return 1
""")

# Adds to the history of prefixes. The argument has an entry and a time for each, all separated by spaces.
WRITE_PREFIXES = _script("""
local key = PREFIX .. 'prefixes'
for entry, at in string.gmatch(ARGV[1], '(%S+) (%S+)') do
    if redis.call('ZADD', key, 'NX', at, entry) == 0 then
        local first = redis.call('ZSCORE', key, entry)
        local later = at
        if tonumber(at) < tonumber(first) then
            redis.call('ZADD', key, at, entry)
            later = first
        end
        local second = redis.call('ZSCORE', key, entry .. '+')
        if tonumber(at) ~= tonumber(first) and (not second or tonumber(later) < tonumber(second)) then
            redis.call('ZADD', key, later, entry .. '+')
        end
    end
end
""")

# Returns a row for each of the entries that the history has: the entry, and its one or two times.
READ_PREFIXES = _script("""
local key = PREFIX .. 'prefixes'
local rows = {}
for entry in string.gmatch(ARGV[1], '%S+') do
    local first = redis.call('ZSCORE', key, entry)
    if first then
        table.insert(rows, {entry, first, redis.call('ZSCORE', key, entry .. '+') or nil})
    end
end
return rows
""")

# Drops old entries, and then the oldest of too many. Returns the latest time among the latter, or 0.
TRIM_PREFIXES = _script("""
local oldest_kept, max_entries = unpack(ARGV)

local key = PREFIX .. 'prefixes'
redis.call('ZREMRANGEBYSCORE', key, '-inf', '(' .. oldest_kept)
local last_rank = integer(-1 - max_entries)
local cut_at = redis.call('ZRANGE', key, last_rank, last_rank, 'WITHSCORES')[2]
if not cut_at then return '0' end
redis.call('ZREMRANGEBYRANK', key, 0, last_rank)
return cut_at
""")
