site_name: setpoint
site_description: Steer PyTorch loss weights to targets, compute masked losses, and check your own.
use_directory_urls: false # so that the built site can be read from disk

nav:
  - Start:
      - Quick start: index.md
      - The demo and examples: examples.md
      - Moving from another library: migrating.md
  - Steer:
      - Steering: steering.md
      - Recipes for targets: recipes/targets.md
      - Recipes beside the usual methods: recipes/compared.md
      - The report and logging: report.md
      - Balancing: balancing.md
      - Gradients: gradients.md
      - The control law: control-law.md
      - Steering compared: steering-benchmark.md
  - Compute:
      - Losses: losses.md
      - Depth and SSIM: depth.md
      - RAFT and DUSt3R: recipes/flow-and-points.md
      - MiDaS and Gaussian splatting: recipes/depth-and-splatting.md
      - Writing your own loss: custom-losses.md
      - Speed: loss-speed.md
  - Check:
      - Checking a loss: checker.md
      - Rewriting a loss: recipes/rewriting.md
      - Evidence: checker-evidence.md
  - Stacks:
      - Overview: stacks/index.md
      - PyTorch: stacks/pytorch.md
      - DDP and FSDP2: stacks/distributed.md
      - Lightning: stacks/lightning.md
      - Hugging Face Trainer: stacks/transformers.md
      - Accelerate: stacks/accelerate.md
  - Reference:
      - Overview: api/index.md
      - Objective: api/objective.md
      - Rules: api/rules.md
      - Targets: api/targets.md
      - Extending an objective: api/extending.md
      - Weighters: api/weighters.md
      - Losses: api/losses.md
      - Safe operations: api/safe.md
      - Depth: api/depth.md
      - Checker: api/checker.md
      - Findings: api/findings.md
      - Integrations: api/integrations.md
  - Contributing: contributing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search

hooks:
  - scripts/repository_links.py
