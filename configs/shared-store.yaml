# Two workers of each role, behind a page store that outlives them.
version: 1
prefill-workers: 2
decode-workers: 2
max-total-tokens: 16384
hicache-storage: ~/.cache/kvbaton/pages # or redis://HOST:6379
hicache-storage-size: 5
local-prefill-threshold: 16 # a page or less is not worth a round trip
