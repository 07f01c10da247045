"""Thread scope: overrides of process-wide names that only one thread, and the work it hands off, can see.

Read in this order:

    layers       where overrides live: a stack of layers per thread
    handoff      how a thread or task started inside a block inherits its layers
    stand_ins    what replaces a function or class attribute while some thread overrides it
    flags        the same for a module's flags and classes, which are never written
    thread_scope the block that ties these together
    source       a function's syntax tree, checked against its running code
    rewrite      that tree with its stores sent to a Overrides
    confine      the one line that a shim calls
"""
