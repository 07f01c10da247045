"""bitsandbytes needs no shim of its own: the model lock orders its first calls."""
