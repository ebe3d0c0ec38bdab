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
extra_css: [manual.css]
markdown_extensions: [tables, fenced_code]
nav:
  - index.md
  - Tutorials: [tutorial-training.md, tutorial-regression.md, tutorial-gate.md]
  - Concepts: [pac-bayes.md, reading-a-certificate.md]
  - How to certify:
      - choosing-a-bound.md
      - other-models.md
      - automatic.md
      - metrics.md
      - regression.md
      - data.md
      - labels.md
      - test-sets.md
  - How to train: [training.md, dashboard.md, bayesian.md, fine-tuning.md, scale.md]
  - How to decide: [thresholds.md, sets.md, deployment.md]
  - Reference: [refusals.md, command-line.md, api.md, reference.md, formats.md]
  - Proofs and figures: [papers.md, bounds.md, results.md, speed.md]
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
