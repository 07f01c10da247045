"""Reading bytecode, since source may be missing. It serves the write barriers, the coarse scan and the race detector.

Read in this order:

    expressions  what an instruction's operands were made from
    bytecode     a function's loads, stores and calls, with their operands
    mutators     the names of what changes its operand
    resolver     the objects that an operand stands for, in a running frame
    reach        what a method and all that it calls may do to `self`, with no frame
"""
