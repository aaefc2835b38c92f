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
| `allowances:TENANT` | Hash of writer to its allowance, and of `recalled` to when a request last waited for them |
| `mark:ID`, `barrier` | The last sync in which a process saw documents change; a write for replicas to confirm |
| `documents:COLLECTION`, `lease` | Hash of key to JSON; the holder |
| `changes`, `added:KEY` | List of the changes to managed tenants; a sign that a document has been added once |
| `prefixes` | Sorted set of `ENTRY` by its earliest time, and of `ENTRY+` by its second |

In a cluster the start is `cachewall:{NUMBER}:`, which puts all keys in one hash slot. A script gets that start as its
one declared key. No such key exists, so a cluster runs no script while the slot is split between two nodes.
"""

import msgspec

from cachewall.state.records import TallyKey, UsageKey

PREFIX = "cachewall:"

_HELPERS = """
local PREFIX = KEYS[1]
local LEDGER_TTL_S = 35 * 86400
local ARGUMENTS_PER_CALL = 1000

-- Format a number as plain digits, never with an exponent.
local function integer(number)
    return string.format('%.0f', number)
end

local function month_of(day)
    return string.sub(day, 1, 7)
end

-- Run a command on a list's items from `first` on. Lua can pass only so many at once.
local function call_in_parts(command, key, items, first)
    for start = first, #items, ARGUMENTS_PER_CALL do
        redis.call(command, key, unpack(items, start, math.min(#items, start + ARGUMENTS_PER_CALL - 1)))
    end
end

local expiring = {}

-- Let a key of the ledger's expire. Once in a script is enough.
local function expire_with_ledger(key)
    if not expiring[key] then redis.call('EXPIRE', key, LEDGER_TTL_S) end
    expiring[key] = true
end

-- Raise what a writer has added under each field to its total. Returns the increases, by position.
local function raise_totals(writer, day, fields, totals)
    local key = PREFIX .. 'writer:' .. writer .. ':' .. day
    local increases, raised = {}, {}
    for i, previous in ipairs(redis.call('HMGET', key, unpack(fields))) do
        local increase = tonumber(totals[i]) - tonumber(previous or 0)
        if increase > 0 then
            increases[i] = integer(increase)
            table.insert(raised, fields[i])
            table.insert(raised, totals[i])
        end
    end
    if #raised > 0 then
        redis.call('HSET', key, unpack(raised))
        expire_with_ledger(key)
    end
    return increases
end

local function add_to_budget(budget, day, tenant, increase)
    for _, period in ipairs({day, month_of(day)}) do
        redis.call('HINCRBY', PREFIX .. budget .. ':' .. period, tenant, increase)
        expire_with_ledger(PREFIX .. budget .. ':' .. period)
    end
end

-- Charge the day's and the month's budgets with the part of a writer's total that they do not have yet.
local function charge(budget, writer, day, tenant, field, total)
    local increase = raise_totals(writer, day, {field}, {total})[1]
    if increase then add_to_budget(budget, day, tenant, increase) end
end
"""


def script(body: str) -> str:
    """Put the shared functions before a script's own text."""
    return _HELPERS + body


def spent_field(key: UsageKey) -> str:
    """Return the field that has a writer's quota tokens, as far as the budgets have been charged with them."""
    return f"{key.tenant} {key.model} spent"


def tally_field(writer: str, key: TallyKey) -> str:
    """Return the field that has one of a writer's tallies."""
    return msgspec.json.encode((writer, key)).decode()


# Stores a batch, and returns the sequence that its writer had stored before.
# After the seven named arguments, each record comes as two: the time that it ended, and its JSON.
WRITE_LEDGER = script("""
local writer, sequence, totals_json, oldest_kept, max_records, tallies_json, tally_ttl_s = unpack(ARGV, 1, 7)

local writer_key = PREFIX .. 'writer:' .. writer
local stored_sequence = tonumber(redis.call('GET', writer_key) or 0)
redis.call('SET', writer_key, math.max(stored_sequence, tonumber(sequence)), 'EX', LEDGER_TTL_S)

local last_day
for _, row in ipairs(cjson.decode(totals_json)) do
    local day, tenant, fields, totals = unpack(row)  -- The first field is for the budgets, and the others are columns.
    if day ~= last_day then redis.call('SADD', PREFIX .. 'days', day) end
    last_day = day
    for i, increase in pairs(raise_totals(writer, day, fields, totals)) do
        if i == 1 then
            add_to_budget('spent', day, tenant, increase)
        else
            redis.call('HINCRBY', PREFIX .. 'usage:' .. day, fields[i], increase)
        end
    end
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
call_in_parts('ZADD', requests_key, ARGV, 8)
redis.call('ZREMRANGEBYSCORE', requests_key, '-inf', '(' .. oldest_kept)
redis.call('ZREMRANGEBYRANK', requests_key, 0, integer(-1 - max_records))
return stored_sequence
""")

# Takes, extends or gives up the lease. Returns 0 if another process holds it, and otherwise 1.
HOLD_LEASE = script("""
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
WRITE_DOCUMENTS = script("""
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
SWAP_DOCUMENT = script("""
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
ADD_DOCUMENTS_ONCE = script("""
for i = 2, #ARGV, 2 do
    if redis.call('SET', PREFIX .. 'added:' .. ARGV[i], 1, 'NX', 'EX', LEDGER_TTL_S) then
        redis.call('HSET', PREFIX .. 'documents:' .. ARGV[1], ARGV[i], ARGV[i + 1])
    end
end
""")

# Replaces managed tenants and logs that, if every record is as expected. Returns 1 if so, and otherwise 0.
# Each tenant comes as four arguments: its name, the expected record, the new one, and the entry for the log.
WRITE_TENANTS = script("""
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
WRITE_PREFIXES = script("""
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
READ_PREFIXES = script("""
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
TRIM_PREFIXES = script("""
local oldest_kept, max_entries = unpack(ARGV)

local key = PREFIX .. 'prefixes'
redis.call('ZREMRANGEBYSCORE', key, '-inf', '(' .. oldest_kept)
local last_rank = integer(-1 - max_entries)
local cut_at = redis.call('ZRANGE', key, last_rank, last_rank, 'WITHSCORES')[2]
if not cut_at then return '0' end
redis.call('ZREMRANGEBYRANK', key, 0, last_rank)
return cut_at
""")
