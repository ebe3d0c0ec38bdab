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
  - Using it:
      - automatic.md
      - metrics.md
      - training.md
      - dashboard.md
      - data.md
      - choosing-a-bound.md
      - assumptions.md
      - deployment.md
      - command-line.md
      - fine-tuning.md
      - regression.md
      - scale.md
  - Measurements: [results.md, speed.md]
  - Theory: [estimates.md, papers.md, bounds.md]
  - Reference: [api.md, formats.md, contributing.md]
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
