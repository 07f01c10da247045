"""Decoding with language detection."""

import torch
import whisper

REQUESTS = 16


def set_up():
    model = whisper.Whisper(whisper.ModelDimensions(80, 50, 32, 2, 1, 51865, 32, 32, 2, 2)).eval()
    torch.nn.init.normal_(model.decoder.positional_embedding)
    sounds, options = torch.randn(REQUESTS, 80, 100), whisper.DecodingOptions(fp16=False, sample_len=8)

    def work(number):
        result = whisper.decode(model, sounds[number], options)
        return result.tokens, result.avg_logprob, result.language

    work.model = model
    return work
