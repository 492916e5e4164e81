"""A DuoAttention folder for a tiny model, written by hand."""

import json

from support import by_hand

SINK, RECENT = 2, 4


def ranked(model):
    """Its KV heads, best first. The better half takes all of one layer and none of another."""
    config = model.config.get_text_config(decoder=True)
    width = getattr(config, "num_key_value_heads", None) or by_hand.HEADS
    layers = sorted(by_hand.attentions(model))
    return [(layer, kv) for layer in layers[1:] + layers[:1] for kv in reversed(range(width))]


def streaming_half(model):
    heads = ranked(model)
    return heads[len(heads) // 2 :]


def pattern(folder, model, sink=SINK, recent=RECENT):
    heads = ranked(model)
    layers, width = model.config.get_text_config(decoder=True).num_hidden_layers, heads[0][1] + 1
    scores = {head: 1 - place / len(heads) for place, head in enumerate(heads)}
    rows = ("\t".join(str(scores.get((i, kv), 0.0)) for kv in range(width)) for i in range(layers))
    (folder / "full_attention_heads.tsv").write_text("\n".join(rows) + "\n")
    (folder / "config.json").write_text(json.dumps({"sink_size": sink, "recent_size": recent}))
    return folder
