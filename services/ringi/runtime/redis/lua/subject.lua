-- List a run among the latest that write to one subject, and return them all, newest first.
-- KEYS[1]: the subject.  ARGV: run id, now, how many to keep, seconds to keep the list.
redis.call('ZADD', KEYS[1], ARGV[2], ARGV[1])
redis.call('ZREMRANGEBYRANK', KEYS[1], 0, -ARGV[3] - 1)
redis.call('EXPIRE', KEYS[1], ARGV[4])
return redis.call('ZREVRANGE', KEYS[1], 0, -1)
