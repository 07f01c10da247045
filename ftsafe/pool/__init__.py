"""DevicePool: an Executor whose workers are pinned to devices.

executor   the public class
devices    which devices there are, and the pool's record of each
task       a task, which is also its own Future
scheduler  the queues and the byte budget, under one mutex
worker     a worker thread's life
streams    each worker's stream, and its order with the submitter's
modes      torch's per-thread settings, carried from submitter to worker
janitor    emptying the device cache between tasks
"""

from ftsafe.pool.executor import DevicePool

__all__ = ["DevicePool"]
