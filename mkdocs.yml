site_name: jaxcode
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  hooks.py
  __pycache__/
  .ipynb_checkpoints/
hooks: [docs/hooks.py]

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.arithmatex: { generic: true, inline_syntax: [] }
  - pymdownx.superfences

plugins:
  - search
  - mkdocs-jupyter: { include: ["*.ipynb"], custom_mathjax_url: "", cache: false }
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            separate_signature: true
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first_scheme.ipynb
      - tutorials/one_framework.ipynb
      - tutorials/compressing_embeddings.ipynb
      - tutorials/inverse_problems.ipynb
      - tutorials/inside_a_pipeline.ipynb
      - tutorials/bounds_and_certificates.ipynb
      - tutorials/transport_and_rate_distortion.ipynb
  - Guides:
      - guides/choosing.md
      - guides/scikit_learn.md
      - guides/embeddings.md
      - guides/snapshots.md
      - guides/spectra.md
      - guides/topics.md
      - guides/gaps_and_anomalies.md
      - guides/generator.md
      - guides/guarantee.md
      - guides/pipelines.md
      - guides/scale.md
      - guides/extending.md
  - Theory:
      - theory/paper.md
      - theory/certificates.md
      - theory/training_certificates.md
      - theory/encoding.md
      - theory/sets_and_networks.md
      - theory/transport.md
      - theory/rate_distortion.md
  - Reference:
      - reference/messages.md
      - reference/limits.md
      - reference/glossary.md
      - reference/schemes.md
      - reference/networks.md
      - reference/data.md
      - reference/learning.md
      - reference/encoding.md
      - reference/quantizers.md
      - reference/missing_data.md
      - reference/plots.md
      - reference/certificates.md
      - reference/transport.md
      - reference/rate_distortion.md
      - reference/files.md
      - reference/accelerators.md
      - reference/benchmarks.md
      - reference/gauntlet.md
      - reference/api/jaxcode.md
      - reference/api/parts.md
      - reference/api/theory.md
      - reference/api/tools.md
      - architecture.md
