"""The sharded safetensors writer, on threads and on ranks.

save        the public call
source      the caller's tensors: checked, with possible ties marked
shards      tensors packed into shards, which threads write
file_format one safetensors file
staging     how the new checkpoint takes the old one's place in a single step
other_saves how saves to one folder keep clear of each other
ranks       who writes what under torch.distributed
"""

from ftsafe.checkpoint.save import save_sharded

__all__ = ["save_sharded"]
