"""Shared models: calls that only read a model run together, and calls that write to it take turns.

docs/design.md has the invariant, and the argument that this code keeps it. Read in this order:

    facts         what is known of the libraries, which fill it in themselves
    history       what has been learnt about an object from its calls
    contents      which objects can be parts of another
    record        the walk that finds them
    parts         an object's parts, and the way to one
    tree          its modules, for blocks and replicas
    scan          what a call may write, going by its code alone
    watching      which code has its sites watched
    mutexes       the program's own locks
    readers       which attributes the code of its calls reads
    likely_writes the scan, widened for a third-party module that has not been watched
    model_claim   what all calls' claims share, and how one passes a call that lasts
    stream_order  the order of their kernels on a GPU
    backstop      writes in C that show only afterwards
    lasting       state that lasts from one call to the next
    notes         what the barriers have seen of one call
    calls         a call's claim on the model lock

    budget        what the barriers have cost a call
    effects       what a function in C changes
    unchanged     stores of what is already there
    exemptions    statistics, and state under the program's own lock
    judge         whether a change needs a turn
    call_sites    the barrier at a call
    barriers      the other barriers

    gate          the way in for a call
    blocks        the way in for a block
    per_call      attributes of which each call has its own
    interceptors  where calls are intercepted
    sole_use      the unwatched calls of a module that only one thread has used
    methods       a module's own methods
    every_module  the interceptor on Module itself
    changes       load_state_dict, to, train and their kin
    in_flight     calls that began before their module had an interceptor
    exclusive     a model to oneself
    share         protecting any object, and saying why it takes turns
    replica       a copy of a model over the same weights
    replica_sets  which replicas belong to which model
    per_thread    a replica for each thread
    freeze        which objects become immortal
"""
