site_name: keras-pacbayes
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__/
markdown_extensions: [tables, fenced_code]
nav:
  - index.md
  - tutorial.md
  - Getting a certificate:
      - choosing-a-bound.md
      - automatic.md
      - metrics.md
      - data.md
      - assumptions.md
  - Training on the bound:
      - training.md
      - dashboard.md
      - bayesian.md
      - fine-tuning.md
      - regression.md
      - scale.md
  - Shipping: [deployment.md, command-line.md]
  - Measurements: [results.md, speed.md]
  - Theory: [papers.md, bounds.md]
  - Reference: [glossary.md, api.md, formats.md, contributing.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/fenced_examples.py]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
