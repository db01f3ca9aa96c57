site_name: hydraspeed
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
plugins: [search]
theme:
  name: readthedocs
  highlightjs: false  # it would come from the network
extra_css: [site.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - How-to:
      - how-to/evaluate.md
      - how-to/search.md
      - how-to/hugging-face.md
      - how-to/streams.md
      - how-to/several-optimizers.md
      - how-to/fine-tune.md
      - how-to/post-train.md
      - how-to/pretrain.md
      - how-to/7b-on-8-gpus.md
      - how-to/out-of-memory.md
      - how-to/throughput.md
      - how-to/slurm.md
      - how-to/watch.md
      - how-to/check-gpus.md
      - how-to/from-the-trainer.md
      - DeepSpeed and Trainer scripts: how-to/deepspeed-scripts.md
  - Reference:
      - reference/commands.md
      - Config keys: reference/config.md
      - reference/tasks.md
      - reference/data.md
      - reference/engine.md
      - reference/deepspeed.md
      - reference/formats.md
      - reference/limits.md
      - performance.md
      - architecture.md
