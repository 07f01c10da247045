"""Every private name of torch that ftsafe touches, the default dtype's emulation, and private random streams."""
