"""The Lua script that keeps tenants' limits in Redis. `quota_messages` describes what it takes and returns."""

from cachewall.state.redis_scripts import script

_COUNTERS = """
local RATE_TTL_S = 86400
local SLOTS_TTL_S = 3600

local writer, updates_json = ARGV[1], ARGV[2]
local slot_seconds, overdue_seconds = tonumber(ARGV[3]), tonumber(ARGV[4])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

local function named_limits(numbers)
    return {
        requests_per_minute = numbers[1], tokens_per_minute = numbers[2], concurrency = numbers[3],
        tokens_per_day = numbers[4], tokens_per_month = numbers[5],
        nanos_per_day = numbers[6], nanos_per_month = numbers[7],
    }
end

local function has_rate_limit(limits)
    return limits.requests_per_minute > 0 or limits.tokens_per_minute > 0
end

local function drained(debt, limit_per_minute, minutes)
    if limit_per_minute == 0 then return 0 end
    return math.max(0, debt - minutes * limit_per_minute)
end

-- Return a tenant's request debt and token debt, drained up to now and with what the update adds.
local function updated_debts(update, limits)
    local stored = redis.call('HMGET', PREFIX .. 'rate:' .. update.tenant, 'requests', 'tokens', 'at')
    local minutes = math.max(0, now - (stored[3] or now)) / 60
    local request_debt = drained(stored[1] or 0, limits.requests_per_minute, minutes) + update.requests
    local token_debt = drained(stored[2] or 0, limits.tokens_per_minute, minutes)
    token_debt = math.max(0, token_debt - update.refunded_tokens) + update.tokens
    local least = update.least_debts or {0, 0}
    return math.max(request_debt, least[1]), math.max(token_debt, least[2])
end

local function write_debts(tenant, usage)
    local key = PREFIX .. 'rate:' .. tenant
    redis.call('HSET', key, 'requests', usage.request_debt, 'tokens', usage.token_debt, 'at', now)
    redis.call('EXPIRE', key, RATE_TTL_S)
end

local function put_slots(key, slots)
    if #slots == 0 then return end
    local expiry = tostring(now + slot_seconds)
    local arguments = {}
    for i, slot in ipairs(slots) do
        arguments[2 * i - 1], arguments[2 * i] = expiry, slot
    end
    call_in_parts('ZADD', key, arguments, 1)
    redis.call('EXPIRE', key, SLOTS_TTL_S)
end

-- Return what a tenant's budgets in `spent` tokens, or in `cost`, have been charged in a day and in its month.
local function read_budget(budget, update, least_today, least_this_month)
    local today = redis.call('HGET', PREFIX .. budget .. ':' .. update.day, update.tenant)
    local this_month = redis.call('HGET', PREFIX .. budget .. ':' .. month_of(update.day), update.tenant)
    return math.max(today or 0, least_today), math.max(this_month or 0, least_this_month)
end

-- Enter what a process reports, and return what the tenant has then used. Budgets are read only if it has one.
local function apply_report(update, limits, slots_key)
    redis.call('ZREMRANGEBYSCORE', slots_key, '-inf', now)
    call_in_parts('ZREM', slots_key, update.freed_slots, 1)
    put_slots(slots_key, update.running_slots)
    for _, row in ipairs(update.charges) do
        local budget, day, field, total = unpack(row)
        charge(budget, writer, day, update.tenant, field, total)
    end

    local usage = {
        request_debt = 0, token_debt = 0, running = redis.call('ZCARD', slots_key),
        reserved_tokens = 0, tokens_today = 0, tokens_this_month = 0,
        reserved_nanos = 0, nanos_today = 0, nanos_this_month = 0,
    }
    if has_rate_limit(limits) then
        usage.request_debt, usage.token_debt = updated_debts(update, limits)
    end
    local least = update.least_spent
    if least then
        -- A slot's name ends with what its request has reserved.
        for _, slot in ipairs(redis.call('ZRANGE', slots_key, 0, -1)) do
            usage.reserved_tokens = usage.reserved_tokens + string.match(slot, '%d+$')
            usage.reserved_nanos = usage.reserved_nanos + (string.match(slot, ':(%d+):%d+$') or 0)
        end
        usage.tokens_today, usage.tokens_this_month = read_budget('spent', update, least[1], least[2])
        usage.nanos_today, usage.nanos_this_month = read_budget('cost', update, least[3], least[4])
    end
    return usage
end

local function encode_usage(usage)
    return string.format('[%.17g,%.17g,%.0f,%.0f,%.0f,%.0f,%.0f,%.0f,%.0f]',
        usage.request_debt, usage.token_debt, usage.running,
        usage.reserved_tokens, usage.tokens_today, usage.tokens_this_month,
        usage.reserved_nanos, usage.nanos_today, usage.nanos_this_month)
end
"""

# Amounts are lists of requests, slots, tokens and nanos. A stored allowance has the time of its grant after those.
_ALLOWANCES = """
local RECALL_S = 1
local ROOM_NEEDED = 4  -- times the allowance
local NOTHING = {0, 0, 0, 0}

local function add_amounts(sum, amounts)
    return {sum[1] + amounts[1], sum[2] + amounts[2], sum[3] + amounts[3], sum[4] + amounts[4]}
end

-- Return the usage as it would be if these amounts were taken too.
local function with_amounts(usage, amounts)
    return {
        request_debt = usage.request_debt + amounts[1], running = usage.running + amounts[2],
        token_debt = usage.token_debt + amounts[3], reserved_tokens = usage.reserved_tokens + amounts[3],
        reserved_nanos = usage.reserved_nanos + amounts[4],
        tokens_today = usage.tokens_today, tokens_this_month = usage.tokens_this_month,
        nanos_today = usage.nanos_today, nanos_this_month = usage.nanos_this_month,
    }
end

-- Sum the other processes' allowances. An overdue one is not waited for, and expires as its holder's slots do.
local function read_allowances(key)
    local found = {others = NOTHING, can_wait = false, is_recalled = false, has_own = false}
    local stored = redis.call('HGETALL', key)
    for i = 1, #stored, 2 do
        local holder, value = stored[i], stored[i + 1]
        if holder == 'recalled' then
            found.is_recalled = now < value + RECALL_S
        elseif holder == writer then
            found.has_own = true
        else
            local allowance = cjson.decode(value)
            local age = now - allowance[5]
            if age > slot_seconds then
                redis.call('HDEL', key, holder)
            else
                found.others = add_amounts(found.others, allowance)
                found.can_wait = found.can_wait or age < overdue_seconds
            end
        end
    end
    return found
end

local function put_allowance(key, amounts)
    local value = string.format('[%.0f,%.0f,%.0f,%.0f,%.6f]', amounts[1], amounts[2], amounts[3], amounts[4], now)
    redis.call('HSET', key, writer, value)
    redis.call('EXPIRE', key, slot_seconds)
end
"""

# `fits` must make the same tests as `quota.check_limits`, which then says why a request was refused.
_DECISIONS = """
local function within(used, limit)
    return limit == 0 or used <= limit
end

-- Return whether so much more stays within the limits. `requests` and `slots` are not tested if they are false.
local function fits(usage, limits, requests, slots, rate_tokens, budget_tokens, nanos)
    local tokens_needed = usage.reserved_tokens + budget_tokens
    local nanos_needed = usage.reserved_nanos + nanos
    return (not requests or within(usage.request_debt + requests, limits.requests_per_minute))
        and (not slots or within(usage.running + slots, limits.concurrency))
        and within(usage.token_debt + rate_tokens, limits.tokens_per_minute)
        and within(usage.tokens_today + tokens_needed, limits.tokens_per_day)
        and within(usage.tokens_this_month + tokens_needed, limits.tokens_per_month)
        and within(usage.nanos_today + nanos_needed, limits.nanos_per_day)
        and within(usage.nanos_this_month + nanos_needed, limits.nanos_per_month)
end

local function is_new_request(question)
    return question.slot ~= '' and question.replaced_slot == ''
end

local function question_fits(question, usage)
    local count = is_new_request(question) and 1
    local limits = named_limits(question.limits)
    return fits(usage, limits, count, count, question.tokens, question.prompt_tokens, question.prompt_nanos)
end

local function allowance_fits(wanted, usage, limits)
    local requests, slots = ROOM_NEEDED * wanted[1], ROOM_NEEDED * wanted[2]
    local tokens, nanos = ROOM_NEEDED * wanted[3], ROOM_NEEDED * wanted[4]
    return fits(usage, limits, requests, slots, tokens, tokens, nanos)
end

-- Apply one tenant's report, answer its questions and renew the process's allowance. Returns a `TenantReply` as JSON.
local function update_tenant(update)
    local limits = named_limits(update.limits)
    local slots_key = PREFIX .. 'slots:' .. update.tenant
    local allowances_key = PREFIX .. 'allowances:' .. update.tenant
    local usage = apply_report(update, limits, slots_key)
    local usage_before = encode_usage(usage)
    local allowances = read_allowances(allowances_key)
    local set_aside = add_amounts(allowances.others, update.kept or NOTHING)

    local answers, new_slots, replaced_slots = {}, {}, {}
    local must_recall = false
    for i, question in ipairs(update.questions) do
        local most_usage = with_amounts(usage, set_aside)
        if question_fits(question, most_usage) then
            answers[i] = '["fits",' .. encode_usage(usage) .. ']'
            local count = is_new_request(question) and 1 or 0
            usage = with_amounts(usage, {count, count, question.tokens, question.nanos})
            if question.slot ~= '' then table.insert(new_slots, question.slot) end
            if question.replaced_slot ~= '' then table.insert(replaced_slots, question.replaced_slot) end
        elseif allowances.can_wait or update.kept then
            answers[i] = '["wait",' .. encode_usage(most_usage) .. ']'
            must_recall = true
        else
            answers[i] = '["refused",' .. encode_usage(most_usage) .. ']'
        end
    end
    put_slots(slots_key, new_slots)
    call_in_parts('ZREM', slots_key, replaced_slots, 1)
    if has_rate_limit(limits) then write_debts(update.tenant, usage) end
    if must_recall then redis.call('HSET', allowances_key, 'recalled', now) end

    local is_granted = update.wanted ~= nil and not must_recall and not allowances.is_recalled
        and allowance_fits(update.wanted, with_amounts(usage, allowances.others), limits)
    if is_granted then
        put_allowance(allowances_key, update.wanted)
    elseif update.kept then
        put_allowance(allowances_key, update.kept)
    elseif allowances.has_own then
        redis.call('HDEL', allowances_key, writer)
    end
    return '[' .. usage_before .. ',[' .. table.concat(answers, ',') .. '],' .. tostring(is_granted) .. ']'
end

local replies = {}
for i, update in ipairs(cjson.decode(updates_json)) do
    replies[i] = update_tenant(update)
end
return '[' .. table.concat(replies, ',') .. ']'
"""

# Takes a list of `TenantUpdate` as JSON, and returns a list of `TenantReply` as JSON.
UPDATE_LIMITS = script(_COUNTERS + _ALLOWANCES + _DECISIONS)
