"""Settings that a program makes and then relies on: a seed, a language, an adapter, a hook.

When two requests that are open at once have each set one, and neither started the other, each sees its own value.
Everyone else sees what stock would show. docs/design.md has the whole rule. Read in this order:

    flows         the tree of requests, and the scope in which each keeps its values
    callers       what the code that makes a setting shows of its intent
    attributes    settings that are attributes of an object
    resources     settings of which the process has one, so that later requests get a private one
    host_seeds    Python's and numpy's generators as such
    torchs        torch's generators and its default dtype as such
    process_wide  context managers around backend flags and the environment
    hooks         which of a layer's hooks a request fires
    isolated      the block in which nobody else sees any of them
"""
