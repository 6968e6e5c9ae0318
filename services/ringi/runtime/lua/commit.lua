-- Apply a transition's writes, all or none, if the run is still as its worker saw it.
-- KEYS[1]: the run's head.  ARGV: version, lease, this commit's id, then commands, each led by
-- its number of words.  Returns 1 if it is applied, now or by an earlier try, and otherwise 0.
local version, lease, last = unpack(redis.call('HMGET', KEYS[1], 'version', 'lease', 'commit'))
if last == ARGV[3] then return 1 end
if (version or '0') ~= ARGV[1] or (lease or '') ~= ARGV[2] then return 0 end

local i = 4
while i <= #ARGV do
  local words = tonumber(ARGV[i])
  redis.call(unpack(ARGV, i + 1, i + words))
  i = i + words + 1
end
return 1
