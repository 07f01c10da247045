"""What is known of torch's own modules, for `_models.facts`."""

from ftsafe._models import facts

facts.shared_by_replicas.add("ProcessGroup")
facts.not_parts.update(("ProcessGroup", "ScriptMethod"))  # the second refers to the module that was scripted
facts.not_replicable.update(
    DistributedDataParallel="its gradient hooks belong to one process group; replicate its .module",
    FullyShardedDataParallel="FSDP gathers and frees its weights in every call",
    FSDPModule="FSDP gathers and frees its weights in every call",
)
