"""Shared models: calls that only read a model run together, and calls that write to it take turns.

Read in this order:

    operands      following the operand stack
    bytecode      what one function does to one of its arguments
    stores        what a call stores on the modules of a tree, from their classes' code
    conditions    the stores that happen only for some options, and the writes that no store shows
    history       what has been learnt about an object from its calls
    state         what belongs to an object
    sites         the instructions that may write, and their targets
    access_sets   the objects that one call reads, and those that it writes
    barriers      stopping a call just before it writes
    lasting       noticing state that lasts from one call to the next
    calls         a call's way through the model lock
    blocks        a block's way through it
    per_call      attributes of which each call has its own
    interceptors  where calls are intercepted
    in_flight     calls that began before their module had an interceptor
    exclusive     a model to oneself
    share         protecting any object, and saying why it takes turns
    replica       a copy of a model over the same weights
    replica_sets  which replicas belong to which model
    per_thread    a replica for each thread
"""
