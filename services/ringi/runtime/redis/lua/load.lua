-- Read a run. Given a lease token, claim it too, if it needs that service and nobody holds it.
-- KEYS[1]: the run's head.  ARGV: its log, and to claim: deadlines, run id, service, token, the
-- lease's end, and the most lost workers to accept.
-- Returns {version, lease, lease's end, log}; nil if there is no such run or it cannot be claimed;
-- or, without reading it, the number of workers it has lost if that is too many.
local version, lease, expires, needs, crashes =
  unpack(redis.call('HMGET', KEYS[1], 'version', 'lease', 'until', 'needs', 'crashes'))
if not needs then return nil end

local token = ARGV[5]
if token and lease ~= token then
  if lease ~= '' or needs ~= ARGV[4] then return nil end
  if tonumber(crashes) > tonumber(ARGV[7]) then return tonumber(crashes) end
  lease, expires = token, ARGV[6]
  redis.call('HSET', KEYS[1], 'lease', lease, 'until', expires)
  redis.call('ZADD', ARGV[2], expires, ARGV[3])
end
return {version, lease, expires, redis.call('LRANGE', ARGV[1], 0, -1)}
