-- Applies one batch with the algorithm of the gateway's `windows.rs`. A key is an index into KEYS; times are in milliseconds.

---@alias Units [integer, integer, integer] Their key, the end of the window they came from, and their count.
---@alias Counter [integer, integer, integer, integer] Its key, its calls, its window's length, and the size of the block to reserve.
---@alias Inheritance [integer, integer] A counter's key, and the key of one of its predecessors.

---@type Units[], Counter[][], Inheritance[]
local released, requests, inheritances = unpack(cjson.decode(ARGV[1]))
local clock = redis.call("TIME")
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

---@type { used: number, ends: number?, changed: boolean?, inherited: boolean? }[]
local windows = {}
for key, name in ipairs(KEYS) do
  local fields = redis.call("HMGET", name, "used", "ends")
  local used, ends = assert(tonumber(fields[1] or 0)), assert(tonumber(fields[2] or 0))
  windows[key] = now < ends and { used = used, ends = ends } or { used = 0 }
end

for _, units in ipairs(released) do
  local window = windows[units[1]]
  if window.ends == units[2] then
    window.used, window.changed = math.max(window.used - units[3], 0), true
  end
end

for _, inheritance in ipairs(inheritances) do
  local window, predecessor = windows[inheritance[1]], windows[inheritance[2]]
  if predecessor.ends and (not window.ends or (window.inherited and predecessor.used > window.used)) then
    window.used, window.ends, window.changed, window.inherited = predecessor.used, predecessor.ends, true, true
  end
end

---@param counters Counter[]
---@return number[]? response The index of the first exhausted counter, and the retry delay or -1.
local function find_exhausted_limit(counters)
  local first_index, retry_delay = nil, 0
  for index, counter in ipairs(counters) do
    local window, calls = windows[counter[1]], counter[2]
    if calls == 0 then
      return { first_index or index, -1 }
    elseif window.used >= calls then
      first_index, retry_delay = first_index or index, math.max(retry_delay, window.ends - now)
    end
  end
  return first_index and { first_index, retry_delay }
end

---@param counters Counter[]
---@return number[] response 0, and for each window its end and the time left for its block, or -1.
local function acquire_units(counters)
  local response = { 0 }
  for index, counter in ipairs(counters) do
    local window = windows[counter[1]]
    window.used, window.ends, window.changed = window.used + 1, window.ends or now + counter[3], true
    response[2 * index], response[2 * index + 1] = window.ends, -1
    if counter[4] > 0 and window.used + counter[4] <= counter[2] / 2 then
      -- `now` is rounded down, so up to a millisecond less may be left.
      window.used, response[2 * index + 1] = window.used + counter[4], window.ends - now - 1
    end
  end
  return response
end

local responses = {}
for index, counters in ipairs(requests) do
  responses[index] = find_exhausted_limit(counters) or acquire_units(counters)
end

for key, window in ipairs(windows) do
  if window.changed then
    redis.call("HSET", KEYS[key], "used", window.used, "ends", window.ends)
    redis.call("PEXPIREAT", KEYS[key], window.ends)
  end
end
return responses
