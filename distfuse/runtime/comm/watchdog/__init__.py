"""Turns hangs and silent mismatches between ranks into an error message and the end of the job.

The program's thread logs what it starts, and background threads compare that with the other ranks
through the job's store. No collective is used, so this works while ranks are stuck in one.

- `watchdog`: the threads, the time-out, and the abort.
- `desync`: checks that ranks make the same calls, which `call_log` records.
- `partial_errors`: checks that an error in the middle of a call stops all ranks alike.
- `in_flight`: the collectives that this rank has started, and those that it still waits for.
- `liveness`: a ring of sockets that shows when a process has died.
- `store_client`: every use of the store.
"""
