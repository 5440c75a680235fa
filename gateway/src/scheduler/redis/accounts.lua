-- Buckets and concurrency leases for one or more accounts, all or nothing.
--
-- KEYS, two for each account: its buckets (a hash) and its leases (a sorted set by expiry).
-- ARGV: the action, the time ('' for Redis's own), a lease ('' for none), a lease's life in
-- seconds, the channel that hears of freed slots; then seven for each account: requests a
-- minute and their burst, tokens a minute and their burst, the cap ('' where there is no
-- limit), and the requests and tokens to charge.
--
-- 'take' charges if every bucket can pay, and then leases if every cap has room.
-- 'give' charges regardless, and ends the lease. 'keep' renews the leases, given with spaces.
-- Returns whether it charged and whether it leased, then for each account its two levels and
-- its free slots. Numbers go as text, since Redis would cut them to integers.

local action, lease, life, channel = ARGV[1], ARGV[3], tonumber(ARGV[4]), ARGV[5]
local now = tonumber(ARGV[2])
if not now then
  local time = redis.call('TIME')
  now = time[1] + time[2] / 1e6
end

local function text(number)
  return string.format('%.17g', number)
end

-- A bucket is stored as "level rate burst largest-burst", so that a change of limits acts as it
-- does in memory. Only 'take' changes them: a request may settle long after a reload.
local function bucket(at, stored, updated, amount)
  local rate, burst = tonumber(ARGV[at]), tonumber(ARGV[at + 1])
  if not rate then
    return nil
  end
  local own = { level = burst, rate = rate, burst = burst, largest = burst, amount = tonumber(amount) }
  if stored then
    local level, old_rate, old_burst, largest = string.match(stored, '(%S+) (%S+) (%S+) (%S+)')
    level = math.min(level + math.max(now - updated, 0) * old_rate / 60, old_burst + 0)
    if action ~= 'take' then
      own.rate, own.burst = old_rate + 0, old_burst + 0
    end
    own.level = math.min(level + math.max(own.burst - largest, 0), own.burst)
    own.largest = math.max(own.burst, largest + 0)
  end
  return own
end

local accounts, charges, leases = {}, true, lease ~= ''
for n = 1, #KEYS / 2 do
  local at = 6 + (n - 1) * 7
  local account = { buckets = KEYS[2 * n - 1], leases = KEYS[2 * n], cap = tonumber(ARGV[at + 4]) }
  if ARGV[at] ~= '' or ARGV[at + 2] ~= '' then
    local old = redis.call('HMGET', account.buckets, 'r', 't', 'at')
    account.r = bucket(at, old[1], old[3], ARGV[at + 5])
    account.t = bucket(at + 2, old[2], old[3], ARGV[at + 6])
  end
  for _, name in ipairs({ 'r', 't' }) do
    local own = account[name]
    charges = charges and (action ~= 'take' or not own or own.level >= own.amount)
  end
  if account.cap and lease ~= '' then
    redis.call('ZREMRANGEBYSCORE', account.leases, '-inf', text(now))
    account.free = account.cap - redis.call('ZCARD', account.leases)
    -- Asking again for a lease that is held must not count it twice.
    if action == 'take' and redis.call('ZSCORE', account.leases, lease) then
      account.free = account.free + 1
    end
    leases = leases and (action ~= 'take' or account.free > 0)
  end
  accounts[n] = account
end
leases = leases and charges

local reply = { charges and '1' or '0', leases and '1' or '0' }
for _, account in ipairs(accounts) do
  local fields, full_in = {}, 0
  for _, name in ipairs({ 'r', 't' }) do
    local own = account[name]
    if own then
      own.level = math.min(own.level - (charges and own.amount or 0), own.burst)
      fields[#fields + 1] = name
      fields[#fields + 1] = string.format('%.17g %.17g %.17g %.17g', own.level, own.rate, own.burst, own.largest)
      full_in = math.max(full_in, (own.burst - own.level) * 60 / math.max(own.rate, 1))
    end
    reply[#reply + 1] = text(own and own.level or 0)
  end
  if #fields > 0 then
    redis.call('HSET', account.buckets, 'at', text(now), unpack(fields))
    -- A full bucket is the same as none.
    redis.call('EXPIRE', account.buckets, math.ceil(math.min(full_in, 1e7)) + 1)
  end
  if account.free and action == 'give' then
    if redis.call('ZREM', account.leases, lease) == 1 and account.free <= 0 then
      redis.call('PUBLISH', channel, account.leases)
    end
  elseif account.free and leases then
    for one in string.gmatch(lease, '%S+') do
      redis.call('ZADD', account.leases, text(now + life), one)
    end
    redis.call('EXPIRE', account.leases, math.ceil(life) + 1)
    account.free = account.free - 1
  end
  reply[#reply + 1] = text(account.free or 1)
end
return reply
