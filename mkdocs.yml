site_name: jaxenvs
site_description: A JAX-native runtime for reinforcement-learning environments
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [jaxenvs, adapters, examples]

# `mkdocs build --strict` fails on any of these.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light mode }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            extensions: [docs/griffe_fields.py]
            filters: ["!^_", "!^tree_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - FAQ: faq.md
  - Tutorial:
      - tutorial/tour.md
      - Coming from other libraries: tutorial/coming-from.md
      - tutorial/writing-an-env.md
  - How-to:
      - how-to/mujoco.md
      - how-to/host-envs.md
      - how-to/atari.md
      - how-to/envpool.md
      - how-to/mixed-batches.md
      - how-to/send-and-recv.md
      - how-to/several-agents.md
      - how-to/pettingzoo.md
      - how-to/other-suites.md
      - how-to/add-a-backend.md
      - how-to/wrappers.md
      - how-to/write-a-wrapper.md
      - how-to/legal-actions.md
      - how-to/levels.md
      - how-to/costs-and-trials.md
      - how-to/snapshots.md
      - how-to/evaluation.md
      - how-to/replay.md
      - how-to/offline-data.md
      - how-to/goals-and-her.md
      - how-to/checkpoints.md
      - how-to/specs.md
      - how-to/datasets.md
      - how-to/trainers.md
      - Exports: how-to/exports.md
      - how-to/notebooks.md
      - how-to/fast-rollouts.md
      - how-to/scaling.md
      - how-to/profiling.md
      - how-to/debugging.md
  - Reference:
      - reference/batches.md
      - reference/infos.md
      - reference/capabilities.md
      - reference/envs.md
      - reference/benchmarks.md
      - Limits and peers: reference/limits.md
      - API:
          - Overview: reference/api/index.md
          - jaxenvs: reference/api/jaxenvs.md
          - jaxenvs.wrappers: reference/api/wrappers.md
          - jaxenvs.replay: reference/api/replay.md
          - jaxenvs.her: reference/api/her.md
          - jaxenvs.numerics: reference/api/numerics.md
          - jaxenvs.upgrade: reference/api/upgrade.md
          - jaxenvs.adapters: reference/api/adapters.md
          - jaxenvs.envs: reference/api/envs.md
  - Design:
      - design/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
