"""An app on the loopback address, whose handler takes a seed and samples."""

import gradio
from gradio_client import Client
from tiny import saved_llama, text
from transformers import pipeline, set_seed

REQUESTS = 16


def set_up():
    generator = pipeline("text-generation", saved_llama(), device="cpu")

    def write(prompt, seed):
        set_seed(int(seed))
        return generator(prompt, max_new_tokens=12, do_sample=True)[0]["generated_text"]

    app = gradio.Interface(
        write,
        ["text", "number"],
        "text",
        api_name="write",
        concurrency_limit=4,
        analytics_enabled=False,
        flagging_mode="never",
    )
    address = app.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True, share=False)[1]
    client = Client(address, verbose=False, analytics_enabled=False)
    return lambda number: client.predict(text(number), number, api_name="/write")
