"""Making a tiny model say what a test needs, while its attention stays its own."""

from contextlib import contextmanager
from unittest import mock

from locos._model.answering import Answer, Batch
from locos._model.engine import Engine


@contextmanager
def replying(tokenizer, reply):
    """``reply(prompt)`` is what the model would go on to say. The stop test decides how much is."""

    def answered(request, logprob):
        stop, said = request.stop_test(), []
        text = reply(tokenizer.decode(request.prompt)) + tokenizer.eos_token
        for token in tokenizer(text, add_special_tokens=False).input_ids:
            said.append(token)
            if ending := stop(token):
                return Answer(said, logprob, ending)
        raise AssertionError("The end token did not end the reply.")

    def sweep(_engine, requests, interventions, _means=None):
        for index in range(len(interventions)):
            yield index, [answered(request, -1.0) for request in requests]

    def answer(batch):
        return [answered(request, -1.0) for request in batch.requests]

    with mock.patch.object(Engine, "sweep", sweep), mock.patch.object(Batch, "answer", answer):
        yield
