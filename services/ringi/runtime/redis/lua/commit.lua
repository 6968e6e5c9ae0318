-- Apply a transition's writes, all or none, if the run is still as its worker saw it.
-- KEYS: the run's head, then each write's key.  ARGV: version, lease, the new version, then each
-- write's other words, led by their number.  Returns 1 if it is applied, now or by an earlier try,
-- and otherwise 0.
local version, lease = unpack(redis.call('HMGET', KEYS[1], 'version', 'lease'))
if version == ARGV[3] then return 1 end
if (version or '') ~= ARGV[1] or (lease or '') ~= ARGV[2] then return 0 end

local i = 4
for key = 2, #KEYS do
  local words = tonumber(ARGV[i])
  redis.call(ARGV[i + 1], KEYS[key], unpack(ARGV, i + 2, i + words))
  i = i + words + 1
end
return 1
