"""Fine-tuning runs, each with a seed and an accumulation of its own."""

import datasets
from tiny import saved_llama, text
from trl import SFTConfig, SFTTrainer

REQUESTS = 4
datasets.disable_progress_bars()


def set_up():
    folder, rows = saved_llama(attention_dropout=0.1), [text(number) for number in range(16)]

    def work(number):
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
        own = {"seed": number, "gradient_accumulation_steps": 1 + number % 2}
        options = SFTConfig(f"run{number}", max_steps=3, per_device_train_batch_size=2, **quiet, **own)
        trainer = SFTTrainer(folder, options, train_dataset=datasets.Dataset.from_dict({"text": rows}))
        trainer.train()
        return trainer.model.state_dict()

    return work
