"""While a continuous-batching manager lives, an ordinary forward reaches the paged kernel with no paged cache."""

import transformers

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_llama, token_ids


def scenario(trial: Trial) -> None:
    if not hasattr(transformers, "ContinuousBatchingConfig"):
        trial.skip("this version's manager does not switch the attention")
    model, ids = tiny_llama(attn_implementation="eager").requires_grad_(False), token_ids(0)
    logits = model(ids).logits
    manager = model.init_continuous_batching(
        generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0),
        continuous_batching_config=transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
    )

    def forward() -> None:
        try:
            trial.expect_equal(model(ids).logits, logits, "a forward beside the manager has wrong logits")
        except Exception as error:
            trial.expect(False, f"a forward beside the manager raised {type(error).__name__}")

    manager.start()
    try:
        manager.add_request(ids[0].tolist(), max_new_tokens=1)
        tokens = manager.get_result(timeout=30).generated_tokens
        trial.expect_equal(tokens, [int(logits[0, -1].argmax())], "the manager's own request has a wrong token")
        trial.interject(forward).join()
    finally:
        manager.stop(block=True, timeout=30)
    forward()
