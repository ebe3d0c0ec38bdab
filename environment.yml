name: keras-pacbayes
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  # conda-forge's TensorFlow and TensorFlow Probability are too old for Keras 3.15.
  - pip:
      - -c constraints.txt
      - -e .
