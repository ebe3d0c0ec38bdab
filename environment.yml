name: keras-pacbayes
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  # conda-forge's TensorFlow and TensorFlow Probability are too old.
  - pip:
      - -c constraints.txt
      - -e .
