"""Small tokenizers of the two common kinds, trained offline on the built-in filler."""

from functools import cache
from importlib.resources import files

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from support.tiny import BOS, EOS, PAD, TURN

VOCAB = 640
STYLES = ("byte-level", "sentencepiece")
# As Llama 2's and Mistral's: no special token before the reply, and BOS spelt out.
INST = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role != 'assistant' else ' ' + m.content }}"
    "{% endfor %}"
)


def small_tokenizer(style, chat_template=None, bos=False):
    backend = Tokenizer.from_str(_trained(style))
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, backend.token_to_id(BOS))]
        )
    marks = {"pad_token": PAD, "bos_token": BOS, "eos_token": EOS}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **marks)


@cache
def _trained(style):
    tokenizer = Tokenizer(models.BPE())
    if style == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        # As Llama's: only the start of a whole text gets a space before it.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = ["\n", *map(chr, range(33, 127))]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=[PAD, BOS, TURN, EOS],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    filler = (files("locos._data") / "built_in" / "filler.txt").read_text(encoding="utf-8")
    tokenizer.train_from_iterator([filler], trainer)
    return tokenizer.to_str()
