# The paper's figures as commands. docs/reproducing.md says how to read this file.
models:
  - Qwen/Qwen3-8B
  - Qwen/Qwen3-14B
  - Qwen/Qwen3-32B
  - google/gemma-3-12b-it
  - google/gemma-3-27b-it
  - allenai/Olmo-3.1-32B-Instruct

# By family, what SAMPLING stands for.
sampling:
  qwen3: --temperature 0.6 --top-p 0.95 --top-k 20
  gemma3: --temperature 1.0 --top-p 0.95 --top-k 64
  olmo3: --temperature 1.0 --top-p 0.95

# For each model, with MODEL its Hub id and RUN a folder of its own. Every figure's commands use
# the same RUN, and nothing that two of them share is computed twice. NEEDLES is Wu et al.'s
# needles.jsonl, and LENS a tuned lens for the model.
figures:
  head-maps:
    shows: Scores by layer and head, and where heads read against what they write.
    commands:
      - &detection locos detect MODEL -o RUN --preset paper --probes nolima,niah=NEEDLES
  short-detection:
    shows: The same, by the authors' short protocol of 200 trials.
    commands:
      - locos detect MODEL -o RUN-short --preset paper-short --probes nolima,niah=NEEDLES
  rq1:
    shows: NoLiMa ROUGE-L against k, for LOCOS, Wu/NIAH, Wu/NoLiMa and random heads.
    commands:
      - *detection
      - locos ablate RUN --raw-query --trials 800 --heads locos,wu@niah,wu,random
  rq2:
    shows: The same, for LOCOS, the attention contrast, and dla, which has no contrast.
    commands:
      - *detection
      - locos ablate RUN --raw-query --trials 800 --heads locos,attention,dla
  rq3:
    shows: The same, for the top, the bottom and random heads, with their contributions.
    commands:
      - *detection
      - locos ablate RUN --raw-query --trials 800 --heads locos,bottom,random
  rq4:
    shows: Parametric accuracy and the dissociation score against k, for LOCOS and its rivals.
    commands:
      - *detection
      - locos ablate RUN --raw-query --trials 800 --heads locos,wu@niah,wu,random
      - >-
        locos ablate RUN --raw-query --trials 200 --heads locos,wu@niah,wu,random
        --tasks cities,popqa,arithmetic,text
  rq5:
    shows: MuSiQue and BABILong accuracy with 50 heads ablated.
    commands:
      - *detection
      - >-
        locos ablate RUN --raw-query --heads locos,wu@niah,random --k 50 --draws 1
        --tasks musique:steps,babilong:steps --thinking --seeds 3 SAMPLING
  overlap-and-kv-groups:
    shows: The detectors' top-k overlap, scores by KV group, and the non-answer share of the needle.
    commands:
      - >-
        locos detect MODEL -o RUN --preset paper --probes nolima,niah=NEEDLES
        --detectors all,needle-phi,answer-phi
  consensus:
    shows: Ablating the heads that LOCOS and Wu/NIAH agree on, and each one's own, on both sets.
    commands:
      - *detection
      - >-
        locos ablate RUN --raw-query --trials 800 --heads consensus,locos-only,wu-only
        --k 10,20,50 --tasks probes,niah=NEEDLES
  literal-retrieval:
    shows: The same heads ablated on literal needles.
    commands:
      - *detection
      - locos ablate RUN --raw-query --heads locos,wu@niah,random --tasks niah=NEEDLES
  tuned-lens:
    shows: LOCOS read through a tuned lens.
    commands:
      - >-
        locos detect MODEL -o RUN --preset paper --probes nolima,niah=NEEDLES
        --detectors locos,locos-lens --lens LENS
      - locos ablate RUN --raw-query --trials 800 --heads locos,locos-lens
  patching:
    shows: LOCOS against activation patching. It takes a pass a head, so it has a smaller run.
    commands:
      - >-
        locos detect MODEL -o RUN-patching --probes nolima --holdout 0 --lengths 4000 --depths 5
        --trials 200 --detectors locos,patching,atp
      - locos report RUN-patching

# Once, with the folders of all the models: each figure with a panel a model.
draw: locos report RUN -o paper.html --figures figures
