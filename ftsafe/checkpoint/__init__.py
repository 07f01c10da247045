"""The sharded safetensors writer, on threads and on ranks.

save        the public call
source      the caller's tensors: checked, with possible ties marked, and watched for changes
models      what a model adds: the ties that its loader restores, and its config
aliases     which memory a tensor stands for
checksums   short stand-ins for a tensor's values
shards      tensors packed into shards, which threads write
file_format one safetensors file
staging     how the new checkpoint takes the old one's place in a single step
other_saves how saves to one folder keep clear of each other
disk        flushing files and folders
ranks       a save under torch.distributed
plan        which rank writes what, and whether the ranks agree
"""

from ftsafe.checkpoint.save import save_sharded

__all__ = ["save_sharded"]
