"""The request, and the lock manager. All waiting that keeps one request out of another's way happens here.

Read in this order:

    request       the open blocks of one logical flow of work
    generators    a block that is open in a generator goes wherever that is resumed
    modes         what a claim wants, and when two claims conflict
    lock          the lock and its queue
    waits         the wait-for graph: lending, and deadlocks
    stalls        holders that wait for something which the graph cannot see
    upgrades      a holder that finds that it needs more
    head_starts   short waits for what another thread is finding out
    object_locks  a lock for any object
"""
