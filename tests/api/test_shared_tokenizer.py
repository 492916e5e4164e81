"""Another thread's padding and truncation never reach our tokens, nor ours theirs."""

import locos

from support.tiny import shared_model, tiny_model, tiny_tokenizer

ASKED = ["It rained all week. Noor keeps the key.", "Omar has a boat."], "Who has it?", "Noor does."


def test_the_tokenizers_state_is_neither_read_nor_changed():
    model, tokenizer = shared_model(), tiny_tokenizer()
    wanted = locos.cite(model, tiny_tokenizer(), *ASKED, checker=None)
    # As another thread leaves it between setting its options and encoding.
    tokenizer(["a"], padding="max_length", max_length=6, truncation=True)
    assert locos.cite(model, tokenizer, *ASKED, checker=None) == wanted
    assert len(tokenizer.backend_tokenizer.encode("a").ids) == 6


def test_a_token_that_is_added_later_is_used():
    model, tokenizer = tiny_model(vocab_size=8192), tiny_tokenizer()
    before = locos.explain(model, tokenizer, "Noor keeps the key.", "Who?", answer="Noor").spans
    tokenizer.add_tokens(["keeps the"])
    after = locos.explain(model, tokenizer, "Noor keeps the key.", "Who?", answer="Noor").spans
    assert (5, 14) in after
    assert (5, 14) not in before
