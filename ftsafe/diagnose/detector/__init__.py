"""Finds conflicting accesses from two requests that nothing orders, in a program that runs unedited.

Happens-before, with vector clocks, as in Go's race detector. Where it cannot tell, it assumes more order and not less:
that may hide a race, but invents none. It watches through `sys.monitoring`, so the libraries' stacks stay as they are.

Read in this order:

    clocks         who knows what has happened
    history        the accesses to one thing, and which of them race
    origins        whose code a frame runs, and the stack that a report shows
    events         from `sys.monitoring` to the handlers of the modules below
    sites          which objects an instruction is about to touch

    primitives     order by locks, queues and sockets
    handoffs       order by threads, pools, event loops and ftsafe's blocks
    servers        a server's requests, which share a loop and its workers

    objects        stores on models and their kin, and calls of them
    contents       changes inside their dicts and lists
    hooks          hooks that serve one request
    weights        changes of weights in place, and saving them
    process_state  swapped globals, torch's settings and the environment
    generators     the shared random generators
    instructions   which instructions those are shown

    remedies       what to do about each kind of race
    report         a race in words and in JSON, and accepting one
    session        turning all this on and off
    supervisor     running a program under it
"""
