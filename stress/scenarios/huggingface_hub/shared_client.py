"""close_session() closes the hub's client while another thread is about to send a request with it."""

import huggingface_hub

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    if not hasattr(huggingface_hub, "close_session"):
        trial.skip("before 1.0 each thread has a session of its own")
    client = huggingface_hub.get_session()
    trial.together(huggingface_hub.close_session)
    trial.expect(not client.is_closed, "a thread's client was closed by another")
    trial.expect(huggingface_hub.get_session() is not client, "close_session() did not make way for a new client")
