"""Running one campaign on several processes or machines.

Workers search. The process that started the campaign is the coordinator, and it alone writes the
corpus. A campaign on workers runs like this:

1. `pool.py` provides the workers: processes on this machine (`local.py`), or a Dask cluster.
2. `shards.py` divides the seeds, the queue and the budget into one shard for each worker.
3. `coordinator.py` sends each worker a `Request` for a slice, which is about a second of fuzzing.
   The first request holds the `InitialState`, from which the worker builds its own engine.
4. The worker (`worker.py`) runs the ordinary loop for that time, and returns a `Response` with what
   has changed: findings, counters, queue entries and the components' states.
5. The coordinator adds those changes to its session, and commits as any campaign does. With the
   next requests, it passes new findings and coverage on to the other workers.

If a worker is lost, only its current slice is lost, and that slice is run again. If a cluster gains
or loses a worker, the coordinator divides the campaign again.
"""
