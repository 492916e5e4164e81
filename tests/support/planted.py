"""A one-layer Llama whose heads were wired by hand, so that the right ranking is known.

After "ask" the model names the value of the one cue in its text; after "repeat", the cue itself.
"""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from locos import Head

DECOY, COPIER, PLANTED, IDLE = (Head(0, head) for head in range(4))
HELPER, BACKUP = DECOY, Head(1, PLANTED.head)
FEEDER, WRITERS = Head(0, 2), (Head(2, 0), Head(2, 3))
CUES = ["tower", "pyramid", "opera", "wall"]
VALUES = ["france", "egypt", "australia", "china"]
FILLER = ["rain", "falls", "on", "quiet", "roads", "today"]
WORDS = ["<unk>", "<eos>", "unsure", "ask", "repeat", ".", *CUES, *VALUES, *FILLER]
# The residual stream: each word as read, each word as an answer, and a dimension nobody reads.
READ = {word: index for index, word in enumerate(WORDS)}
SAID = {word: index + len(WORDS) for word, index in READ.items()}
JUNK = 2 * len(WORDS)
HIDDEN, WIDTH = 64, 8
# With this base, the last rotary pair does not turn.
STILL, ROPE_BASE = WIDTH - 1, 1e12
NORMED = HIDDEN**0.5


def planted_tokenizer():
    backend = Tokenizer(models.WordLevel(READ, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


@torch.no_grad()
def planted_model():
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=HIDDEN,
        intermediate_size=4,
        num_hidden_layers=1,
        num_attention_heads=4,
        head_dim=WIDTH,
        rope_parameters={"rope_type": "default", "rope_theta": ROPE_BASE},
        bos_token_id=None,
        eos_token_id=READ["<eos>"],
    )
    model = LlamaForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    model.model.embed_tokens.weight[:, : len(WORDS)] = torch.eye(len(WORDS))
    unembedding = model.lm_head.weight
    for word in WORDS:
        unembedding[READ[word], SAID[word]] = 1
        # Unless a head speaks up, a question gets "unsure" and anything else the end.
        is_question = word in ("ask", "repeat")
        unembedding[READ["unsure" if is_question else "<eos>"], READ[word]] = 0.6

    attention = model.model.layers[0].self_attn
    wiring = {
        PLANTED: ("ask", [SAID[value] for value in VALUES]),
        DECOY: ("ask", [JUNK] * len(CUES)),
        COPIER: ("repeat", [SAID[cue] for cue in CUES]),
    }
    for head, (trigger, written) in wiring.items():
        first = head.head * WIDTH
        attention.q_proj.weight[first + STILL, READ[trigger]] = 12 * WIDTH**0.5 / NORMED
        for slot, cue in enumerate(CUES):
            attention.k_proj.weight[first + STILL, READ[cue]] = 1 / NORMED
            attention.v_proj.weight[first + slot, READ[cue]] = 1 / NORMED
            attention.o_proj.weight[written[slot], first + slot] = 1
    return model


def _with_layers(n):
    """The planted model, followed by layers that do nothing."""
    one = planted_model()
    config = LlamaConfig(**one.config.to_dict() | {"num_hidden_layers": n, "layer_types": None})
    model = LlamaForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    model.load_state_dict(one.state_dict(), strict=False)
    return model


@torch.no_grad()
def two_step_model():
    """The planted head only fetches the cue. The MLP of a second layer turns it into its value."""
    model = _with_layers(2)
    fetch, mlp = model.model.layers[0].self_attn.o_proj.weight, model.model.layers[1].mlp
    for slot, value in enumerate(VALUES):
        held = JUNK + 1 + slot
        fetch[:, PLANTED.head * WIDTH + slot] = torch.eye(HIDDEN)[held]
        mlp.gate_proj.weight[slot, held] = 1
        mlp.up_proj.weight[slot, READ["ask"]] = 2 / HIDDEN
        mlp.down_proj.weight[SAID[value], slot] = 2
    return model


@torch.no_grad()
def backed_up_model():
    """Three layers. BACKUP does PLANTED's job, but is heard only when that falls silent.

    DECOY's place is taken by a head that helps a little, and cannot answer alone.
    """
    model = _with_layers(3)
    first, second = (layer.self_attn for layer in model.model.layers[:2])
    mlp, eye = model.model.layers[1].mlp, torch.eye(HIDDEN)
    for name in ("q_proj", "k_proj", "v_proj"):
        own = slice(BACKUP.head * WIDTH, (BACKUP.head + 1) * WIDTH)
        getattr(second, name).weight[own] = 2 * getattr(first, name).weight[own]
    for slot, value in enumerate(VALUES):
        held = JUNK + 1 + slot
        first.o_proj.weight[JUNK, PLANTED.head * WIDTH + slot] = 1
        first.o_proj.weight[:, HELPER.head * WIDTH + slot] = 0.1 * eye[SAID[value]]
        second.o_proj.weight[held, BACKUP.head * WIDTH + slot] = 0.1
        mlp.gate_proj.weight[slot] = 5 * (eye[READ["ask"]] - 2 * eye[JUNK])
        mlp.up_proj.weight[slot, held] = 0.05
        mlp.down_proj.weight[SAID[value], slot] = 1
    return model


@torch.no_grad()
def circuit_model():
    """Three layers. Either of the WRITERS gives the answer, once FEEDER has seen that a cue exists.

    DECOY still attends to the cue, and writes what nobody reads.
    """
    model = _with_layers(3)
    model.lm_head.weight *= 0.5
    first, last, seen = model.model.layers[0].self_attn, model.model.layers[2].self_attn, JUNK + 1
    fed = slice(FEEDER.head * WIDTH, (FEEDER.head + 1) * WIDTH)
    for writer in WRITERS:
        own = slice(writer.head * WIDTH, (writer.head + 1) * WIDTH)
        last.k_proj.weight[own], last.v_proj.weight[own] = (
            each.weight[fed] for each in (first.k_proj, first.v_proj)
        )
        last.o_proj.weight[:, own] = 1.5 * first.o_proj.weight[:, fed]
        last.q_proj.weight[own.start + STILL, seen] = 16 * WIDTH**0.5 / NORMED
    first.o_proj.weight[:, fed] = torch.eye(HIDDEN)[:, seen, None]
    return model


def planted_rows(trigger, count=24, seed=0):
    rng = random.Random(seed)
    rows = []
    for index in range(count):
        cue, value = CUES[index % 4], VALUES[index % 4]
        words = rng.choices(FILLER, k=20)
        words.insert(rng.randrange(20), cue)
        answer = value if trigger == "ask" else cue
        rows.append({"prompt": " ".join([*words, trigger]), "answer": answer, "evidence": cue})
    return rows
