"""A chain over a local pipeline, with an answer's length chosen for each request."""

from langchain_core.prompts import PromptTemplate
from langchain_huggingface import HuggingFacePipeline
from tiny import saved_llama, text
from transformers import pipeline

REQUESTS = 16


def set_up():
    model = HuggingFacePipeline(pipeline=pipeline("text-generation", saved_llama(), device="cpu", do_sample=False))
    prompt = PromptTemplate.from_template("the {words}")

    def work(number):
        return (prompt | model.bind(pipeline_kwargs={"max_new_tokens": 4 + number})).invoke({"words": text(number)})

    return work
