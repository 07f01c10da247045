"""Make an architecture small, and call it from four threads. For `architectures.py`."""

import copy
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

import ftsafe
from ftsafe._models.history import turns_taken

PARALLEL, TAKES_TURNS, WRONG, NOT_RUN = "is parallel", "takes turns", "is wrong", "does not run small on stock"
THREADS, ROUNDS = 4, 2
MOST_PARAMETERS = 40_000_000
WIDTH, HEADS = 64, 2


def each(names, value):
    return dict.fromkeys(names.split(), value)


FEW_LAYERS = each("num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers", 2)
FEW_LAYERS |= each("num_encoder_layers num_decoder_layers", 2)
LIGHT = {
    "image_size": 224,
    **each("num_experts num_local_experts n_routed_experts moe_num_experts", 8),
    **each("num_experts_per_tok moe_topk moe_k top_k_experts", 2),
    **each("n_group topk_group first_k_dense_replace", 1),
    **each("intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim moe_intermediate_size n_inner d_inner", 64),
    **each("shared_expert_intermediate_size intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size", 64),
    **each("vocab_size vocab_size_per_layer_input entity_vocab_size encoder_hash_byte_group_vocab", 512),
}
NARROW = {
    **each("hidden_size d_model n_embd dim emb_dim embed_dim out_hidden_size lru_width", WIDTH),
    **each("num_attention_heads num_key_value_heads n_head n_heads num_heads num_kv_heads", HEADS),
    **each("encoder_attention_heads decoder_attention_heads", HEADS),
    **each("head_dim d_kv rotary_dim", WIDTH // HEADS),
}
THIN = {
    **each("hidden_size d_model n_embd", 256),
    **each("num_attention_heads num_key_value_heads n_head n_heads", HEADS),
}
"""For models whose heads must keep their usual size of 128."""
LEFT_UNSET = ("num_experts_per_tok", "n_group", "topk_group", "head_dim", "num_key_value_heads")
SIZES = [FEW_LAYERS | LIGHT | NARROW, FEW_LAYERS | LIGHT | THIN, FEW_LAYERS | LIGHT, LIGHT | NARROW, {}]


def shrunk(config, sizes):
    """Return the arguments of a config like `config`, but with `sizes`."""
    changes, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            changes[name] = shrunk_part(value, sizes)
        elif type(value) is int and name in sizes:
            changes[name] = min(value, sizes[name])
        elif type(value) is int and name.endswith(("token_id", "token_index")) and value >= 512 and sizes:
            changes[name] = 256 + value % 256
        elif type(value) is list and "depth" in sizes and len(value) == layers and len(value) > 4:
            changes[name] = [value[0], next((item for item in value if item != value[0]), value[0])]
        elif value is None and name in sizes and name in LEFT_UNSET:
            changes[name] = sizes[name]
        elif type(value) is list and sizes and name == "depths":
            changes[name] = [min(depth, 2) for depth in value]
    return changes


def shrunk_part(config, sizes):
    """The config around it may have given it values that are not its class's defaults."""
    default = vars(type(config)())
    given = {name: value for name, value in vars(config).items() if name[0] != "_" and default.get(name) != value}
    return type(config)(**given | shrunk(config, sizes))


def small_models(model_type):
    """Yield ways to make the architecture small, with its language head if it has one."""
    for sizes in SIZES:
        try:
            default = AutoConfig.for_model(model_type)
            config = type(default)(**shrunk(default, sizes)) if sizes else default
        except Exception:
            continue
        heads = (AutoModelForImageTextToText, AutoModelForSeq2SeqLM, AutoModelForCausalLM)
        for auto in [*[head for head in heads if type(config) in head._model_mapping][:1], AutoModel]:
            with suppress(Exception):
                with torch.device("meta"):
                    outline = auto.from_config(copy.deepcopy(config))
                if sum(each.numel() for each in (*outline.parameters(), *outline.buffers())) <= MOST_PARAMETERS:
                    torch.manual_seed(0)
                    yield auto.from_config(copy.deepcopy(config)).float().eval()


def setting(model, names, default):
    parts = [getattr(model.config, f"{kind}_config", None) for kind in ("vision", "audio", "encoder")]
    values = (
        vars(part).get(name) for part in (*parts, model.config) if hasattr(part, "__dict__") for name in names.split()
    )
    return next(filter(None, values), default)


def inputs_for(model, number, *, with_optional):
    """Return the arguments of one request. Batch sizes and lengths differ from one `number` to the next."""
    generator, batch, length = torch.Generator().manual_seed(number), 1 + number % 2, 8 + 4 * number
    random, ids = partial(torch.randn, generator=generator), partial(torch.randint, 4, 30, generator=generator)
    size = setting(model, "image_size", 64 + 32 * (number // 2))
    image = (setting(model, "num_channels", 3), *(size[-2:] if isinstance(size, list | tuple) else (size, size)))
    frames = vars(model.config).get("num_frames")
    bins, positions = setting(model, "num_mel_bins", None), setting(model, "max_source_positions", None)
    makers = {
        "input_ids": lambda: ids((batch, length)),
        "decoder_input_ids": lambda: ids((batch, 3 + number)),
        "qformer_input_ids": lambda: ids((batch, 5)),
        "bbox": lambda: ids((batch, length, 4)).sort().values,
        "pixel_values": lambda: random(batch, *[frames] * bool(frames), *image),
        "input_values": lambda: random(batch, *[1] * hasattr(model.config, "codebook_size"), 2000 + 400 * number),
        "input_features": lambda: (
            random(batch, bins, 2 * positions)
            if bins and positions
            else random(batch, 8 * length, bins or setting(model, "feature_projection_input_dim input_dim", 80))
        ),
    }
    taken = inspect.signature(model.forward).parameters
    if "grid_thw" in taken:  # a vision tower that takes its image as a row of patches
        side, patch = 4 + 4 * (number // 2), setting(model, "patch_size", 14)
        width = image[0] * setting(model, "temporal_patch_size", 1) * patch**2
        return {next(iter(taken)): random(side**2, width), "grid_thw": torch.tensor([[1, side, side]])}
    main = model.main_input_name if isinstance(model.main_input_name, str) else "input_ids"
    return {
        name: make()
        for name, make in makers.items()
        if name in taken and (name == main or name == "decoder_input_ids" or with_optional)
    }


def tensors_in(value):
    if isinstance(value, dict | list | tuple):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in tensors_in(item)]
    return [value] if torch.is_tensor(value) else []


def run(model, request):
    method, arguments = request
    with torch.no_grad(), ftsafe.rng(0):
        return tensors_in(getattr(model, method)(**arguments))


def requests_for(model):
    """Return a request for each thread, with the most options that work on stock. Raises if there is none."""
    generating = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    wishes = [("__call__", {}), ("generate", generating), ("__call__", {"output_hidden_states": True})]
    wishes.append(("generate", {**generating, "num_beams": 2}))

    def requests(*, with_optional):
        inputs = [inputs_for(model, number, with_optional=with_optional) for number in range(THREADS)]
        return [first_that_works(model, wish, arguments) for wish, arguments in zip(wishes, inputs, strict=True)]

    with suppress(Exception):
        return requests(with_optional=False)
    return requests(with_optional=True)


def first_that_works(model, wish, arguments):
    for method, options in (wish, ("__call__", {})):
        with suppress(Exception):
            return (request := (method, arguments | options)), run(model, request)
    hybrid = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    return (request := ("__call__", arguments | hybrid)), run(model, request)


def are_close(got, want):
    return len(got) == len(want) and all(
        mine.shape == theirs.shape and torch.allclose(mine, theirs, rtol=1e-4, atol=1e-6, equal_nan=True)
        for mine, theirs in zip(got, want, strict=True)
    )


def serial_results(pristine, requests, request):
    """Yield what a request gives on stock, first alone and then after each other: some models keep state for good."""
    for earlier in [[], *([each] for each in requests)]:
        model = copy.deepcopy(pristine)
        yield [run(model, each) for each in (*earlier, request)][-1]


def count_turns():
    return sum(turn["count"] for record in turns_taken() for turn in record["turns"])


def run_on_threads(model, requests):
    """Return each round's results, and why the calls of the last did not run in parallel, if they did not."""
    start, inside, waiting = threading.Barrier(THREADS), threading.Barrier(THREADS), set()

    def meet(*_):
        if (thread := threading.get_ident()) in waiting:
            waiting.remove(thread)
            with suppress(threading.BrokenBarrierError):
                inside.wait(5)

    def serve(request, *, meets):
        waiting.update([threading.get_ident()] * meets)
        start.wait(60)
        return run(model, request)

    with ExitStack() as hooks, ThreadPoolExecutor(THREADS) as pool:
        for part in model.modules():  # some `generate` methods never call the model itself
            if isinstance(part, transformers.PreTrainedModel):
                hooks.enter_context(part.register_forward_pre_hook(meet))
        rounds = [list(pool.map(partial(serve, meets=False), requests)) for _ in range(ROUNDS)]
        reasons, before = ftsafe.takes_turns(model), count_turns()
        rounds.append(list(pool.map(partial(serve, meets=not reasons), requests)))
    if not reasons and (inside.broken or count_turns() > before):
        reasons = [reason for turn in turns_taken()[-1]["turns"] for reason in turn["reasons"]] or ["they did not meet"]
    return rounds, reasons


def share(model_type):
    """Return the verdict on one architecture, and the reason for it."""
    problem = "it cannot be made small"
    for model in small_models(model_type):
        try:
            pristine = copy.deepcopy(model)
            requests, wanted = zip(*requests_for(model), strict=True)
        except Exception as error:
            problem = f"{type(error).__name__}: {' '.join(str(error).split())[:100]}"
            continue
        if all(wanted):
            break
    else:
        return NOT_RUN, problem
    try:
        with ftsafe.patched():
            rounds, reasons = run_on_threads(copy.deepcopy(pristine), requests)
    except Exception as error:
        return WRONG, f"{type(error).__name__}: {error}"
    for results in rounds:
        for request, got, want in zip(requests, results, wanted, strict=True):
            if not are_close(got, want) and not any(
                are_close(got, other) for other in serial_results(pristine, requests, request)
            ):
                return WRONG, f"{request[0]}({', '.join(request[1])}) gave a result that one thread never gets"
    return (TAKES_TURNS, reasons[0]) if reasons else (PARALLEL, "")
