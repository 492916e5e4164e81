"""A web service that answers from a folder of text files, with citations.

    pip install fastapi uvicorn langchain-core
    python examples/cited_answers.py FOLDER [--model MODEL]
    curl localhost:8000/ask --json '{"question": "Can I return an opened item?"}'

A request may also hold `history`, and an `answer` from another model, which is then checked.
"""

import argparse
from pathlib import Path
from typing import Literal

import uvicorn
from fastapi import FastAPI, HTTPException
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import locos

PROMPT = ChatPromptTemplate(
    [
        ("system", "Answer briefly, from the documents alone."),
        ("placeholder", "{history}"),
        ("human", "{documents}\n\n{question}"),
    ]
)


class Request(BaseModel, extra="forbid"):
    question: str
    history: list[tuple[Literal["user", "assistant"], str]] = []
    answer: str | None = None


def service(retriever, model, tokenizer, **options):
    """Any LangChain retriever serves. ``options`` are those of ``locos.cite``."""
    app = FastAPI()

    # Not async, so FastAPI gives each request a thread. locos lets them take turns at the model.
    @app.post("/ask")
    def ask(request: Request):
        question, answer = request.question, request.answer
        found = retriever.invoke(question)
        listed = "\n\n".join(f"[{n}] {each.page_content}" for n, each in enumerate(found, 1))
        chat = PROMPT.format_messages(history=request.history, documents=listed, question=question)
        try:
            return locos.cite(model, tokenizer, found, question, answer, messages=chat, **options)
        except locos.InputError as error:
            raise HTTPException(422, str(error)) from None

    return app


class MeanEmbeddings(Embeddings):
    def __init__(self, name):
        self.encode = pipeline("feature-extraction", name)

    def embed_query(self, text):
        return self.encode(text, truncation=True, return_tensors=True)[0].mean(0).tolist()

    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]


def paragraph_retriever(folder, embedder):
    paragraphs = [
        Document(text.strip(), id=f"{file.name}#{n}", metadata={"title": file.stem})
        for file in sorted(folder.glob("*.txt"))
        for n, text in enumerate(file.read_text(encoding="utf-8").split("\n\n"), 1)
        if text.strip()
    ]
    if not paragraphs:
        raise SystemExit(f"{folder} has no .txt file with any text.")
    store = InMemoryVectorStore.from_documents(paragraphs, MeanEmbeddings(embedder))
    return store.as_retriever(search_kwargs={"k": 3})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    retriever = paragraph_retriever(args.folder, args.embedder)
    model = AutoModelForCausalLM.from_pretrained(args.model, device_map="auto")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    uvicorn.run(service(retriever, model, tokenizer), host="127.0.0.1", port=args.port)


if __name__ == "__main__":
    main()
