"""Overrides of process-wide names that only one request, and the work that it hands off, can see.

Read in this order:

    propagation    how a thread or task that is started inside a block inherits it
    proxies        what replaces a function or class attribute while some request overrides it
    flags          the same for a module's flags and classes, which are never written
    overrides      the block that ties these together
    rewrite        a function's syntax tree, with its stores sent to such a block
    request_local  the one line that a shim calls

For state that C code reads, and so has one place in the process:

    environment    a request's layer over the environment
    staged         a request's view of flags or a generator, put in place around each call that uses it
    settings       where nothing else will do, blocks that disagree take turns
"""
