"""The request, and the lock manager. All waiting that keeps one request out of another's way happens here.

Read in this order:

    request       the open blocks of one logical flow of work
    generators    a block that is open in a generator goes wherever that is resumed
    modes         what a claim wants, and when two claims conflict
    claims        a lock's tables, a claim on it, and a wait
    stacks        stacks for messages
    waits         the wait-for graph: lending, and deadlocks
    stalls        holders that wait for something which the graph cannot see
    lock          the lock and its queue
    upgrades      a holder that finds that it needs more
    object_locks  a lock for any object
"""
