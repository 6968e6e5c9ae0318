"""`ringi drill`: break a throwaway deployment under load, then check the promises from outside.

    plan ─▶ faults ─▶ fleet (`ringi serve` with `agent`) ─▶ orders (the ledger) ─┐
    workload ─▶ driver ◀─▶ topics ───────────────────────────────────────────────┴─▶ audit

`conduct` runs it all. `audit` sees nothing of Ringi but its public topics.
"""
