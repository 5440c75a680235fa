-- Publishes one gateway's summary and returns those of the others that are alive.
--
-- KEYS: a hash from gateway to "expiry summary". ARGV: the gateway, its summary, and for how
-- many seconds that stands. An empty summary withdraws it.

local now = tonumber(redis.call('TIME')[1])
if ARGV[2] == '' then
  redis.call('HDEL', KEYS[1], ARGV[1])
  return {}
end
redis.call('HSET', KEYS[1], ARGV[1], (now + ARGV[3]) .. ' ' .. ARGV[2])
redis.call('EXPIRE', KEYS[1], 60)

local others, all = {}, redis.call('HGETALL', KEYS[1])
for at = 1, #all, 2 do
  local expiry = string.match(all[at + 1], '^%d+')
  if not expiry or tonumber(expiry) < now then
    redis.call('HDEL', KEYS[1], all[at])
  elseif all[at] ~= ARGV[1] then
    others[#others + 1] = string.sub(all[at + 1], #expiry + 2)
  end
end
return others
