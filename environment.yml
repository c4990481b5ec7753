name: ad_companion
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - -c constraints.txt
      - -e .[lab]
