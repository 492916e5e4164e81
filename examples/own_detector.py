"""Define a detector, compare it with LOCOS by ablation, and plot the curves.

    python examples/own_detector.py [MODEL]

A pilot first finds the questions that the model can answer. A model that can answer none needs
--forced, which supplies the answers.
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import locos


def peak(view):
    """The most that one token of the evidence adds to the answer through a head."""
    written = view.phi[:, view.answer][..., view.needle]  # [heads, answer steps, needle tokens]
    return written.amax(-1).mean(-1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--trials", type=int, default=48)
parser.add_argument("--forced", action="store_true")
args = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(args.model)

scores = locos.detect(
    model, tokenizer, detectors=["locos", peak], trials=args.trials, lengths=160, forced=args.forced
)
print(locos.compare(scores["locos"], scores["peak"], k=10))

# Lower accuracy means a better ranking: the model needed those heads.
rankings = {"locos": scores["locos"], "peak": scores["peak"]}
curves = locos.evaluate(
    model, tokenizer, rankings, k=[3, 10], controls="random", draws=1, trials=args.trials
)
print(curves)
print("peak minus locos:", curves.difference("peak", "locos", k=10))
curves.plot().savefig("curves.png")
