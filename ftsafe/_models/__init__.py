"""The model gate: calls that only read a model run together, and calls that write to it take turns.

Read in this order:

    bytecode    what one function does to one of its arguments
    stores      what a call stores on the modules of a tree, from their classes' code
    conditions  the stores that happen only for some options, and the writes that no store shows
    survey      what one call needs: the objects that it reads, and those that it writes
    turnstile   who goes in, who waits, and what happens when they would wait for each other
    calls       a call's or a block's way through the turnstile
    interceptors       where calls are intercepted
    in_flight   calls that began before their module had an interceptor
    replica     a copy of a model over the same weights
    replica_sets    which replicas belong to which model
"""
