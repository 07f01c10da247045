"""What to do about each kind of race."""

_ARGUMENTS = {
    "tokenizer": {"padding_side", "chat_template", "split_special_tokens", "clean_up_tokenization_spaces"},
    "config": {"output_attentions", "output_hidden_states", "return_dict", "use_cache"},
}
_PER_THREAD = "give each thread its own with `ftsafe.per_thread({}).get()`"
SEED = "Seed inside `with ftsafe.isolated(seed):`, which gives the request a random stream of its own."
DEFAULT_DTYPE = "Set it inside `with ftsafe.isolated():`, or pass `dtype=`."
SETTING = "Set it once, before the threads start. It is one setting for the whole process."
ENVIRONMENT = "Set it before the threads start or inside `with ftsafe.isolated():`, or pass the value as an argument."
SWAP = "Replace it once, before the threads start, and let the replacement look up what each request wants."
SAVING = "Save inside `with ftsafe.shared(model):`, so that no change lands between two weights."
HOOK = "Add the hook inside `with ftsafe.isolated():`, where only the request itself fires it."


def for_shim(shim: str) -> str:
    return f"Add `import ftsafe.auto`: the shim {shim} makes this safe."


def for_store(kind: str, name: str, through: str, is_weight: bool, is_in_a_call: bool, has_shim: bool) -> str:
    if kind == "holder":
        return "Give each request its own object around the model, or hold one lock from the store to its use."
    if is_in_a_call and (has_shim or kind == "module"):
        return "Add `import ftsafe.auto`, which keeps such calls apart."
    if is_in_a_call and kind != "scheduler":
        return f"Call `ftsafe.share(model)` once, so that such calls take turns, or {_PER_THREAD.format('model')}."
    if is_weight:
        return "Make the change inside `with ftsafe.exclusive(model):`, which waits for the calls in flight."
    if kind == "generation config":
        return f"Pass `{name}=...` to `generate()` instead of storing it."
    if name in _ARGUMENTS.get(kind, ()):
        return f"Pass `{name}=...` to the call instead of storing it."
    if through == "set_adapter":
        return f"Pass `adapter_names=[...]` to the call, or {_PER_THREAD.format('model')}."
    if kind == "tokenizer":
        return f"Set it before the threads start, or {_PER_THREAD.format('tokenizer')}."
    if kind in ("scheduler", "processor"):
        return f"Give each request a {kind} of its own, or hold one lock from the change to the last call."
    what = "pipeline" if kind == "pipeline" else "model"
    return f"Put the change and the call inside one `with ftsafe.exclusive({what}):`, or {_PER_THREAD.format(what)}."
