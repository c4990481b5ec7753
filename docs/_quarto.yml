# The menus and the theme of the website. `make site` moves this file to the root of the Quarto project.
project:
  type: website
  output-dir: _site

execute:
  enabled: false

format:
  html:
    theme: default
    toc: true
    mermaid:
      theme: neutral
    html-math-method: mathml
    code-overflow: wrap
    grid:
      body-width: 1000px
    include-in-header:
      text: |
        <style>
          math[display="block"] { margin: 1em 0; overflow-x: auto; overflow-y: hidden; }
          .gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)); gap: 1em; }
          .gallery img { max-height: 220px; object-fit: contain; }
          main table { display: block; overflow-x: auto; font-size: 0.9em; }
          main pre code { font-size: 0.82em; }
          main table col { width: auto !important; }
        </style>

website:
  title: ad_companion
  search: true
  page-navigation: true
  navbar:
    left:
      - { text: Tour, href: nbs/index.ipynb }
      - { text: Course, href: nbs/course/00_start.ipynb }
      - { text: Papers, href: docs/papers/sads_fads.qmd }
      - { text: Library, href: nbs/0_core/00_settings.ipynb }
      - { text: Manual, href: docs/install.qmd }
      - { text: API, href: api/0_adc.qmd }
      - { text: Scorecard, href: figures/SCORECARD.qmd }
      - { text: Gallery, href: gallery.qmd }
  sidebar:
    - title: Course
      contents: [{ auto: nbs/course/*.ipynb }, docs/teaching.qmd]
    - title: Papers
      collapse-level: 1
      contents:
        - nbs/five_detectors.ipynb
        - { section: SADS and FADS, contents: [docs/papers/sads_fads.qmd, { auto: nbs/papers/sads_fads/*.ipynb }] }
        - { section: NST-Net, contents: [docs/papers/nstnet.qmd, { auto: nbs/papers/nstnet/*.ipynb }] }
        - { section: LatAD, contents: [docs/papers/latad.qmd, { auto: nbs/papers/latad/*.ipynb }] }
        - { section: DTS-MixNet, contents: [docs/papers/dtsmixnet.qmd, { auto: nbs/papers/dtsmixnet/*.ipynb }] }
        - { section: The arena, contents: [docs/arena.qmd, { auto: nbs/papers/arena/*.ipynb }] }
    - title: Library
      collapse-level: 1
      contents:
        - { section: Core, contents: nbs/0_core/** }
        - { section: Data, contents: nbs/1_data/** }
        - { section: Alarms, contents: nbs/2_alarms/** }
        - { section: Detectors, contents: nbs/3_detectors/** }
        - { section: Monitoring, contents: nbs/4_monitoring/** }
        - { section: Evaluation, contents: nbs/5_evaluation/** }
        - { section: Studies, contents: nbs/6_studies/** }
        - { section: Commands, contents: nbs/7_app/** }
    - title: Manual
      contents:
        - docs/install.qmd
        - docs/detect.qmd
        - docs/report.qmd
        - docs/operation.qmd
        - docs/fleets.qmd
        - nbs/your_data.ipynb
        - docs/reading.qmd
        - docs/sites.qmd
        - docs/detectors.qmd
        - docs/monitor.qmd
        - docs/data.qmd
        - docs/running.qmd
        - docs/research.qmd
        - nbs/workbench.ipynb
        - docs/cluster.qmd
        - docs/performance.qmd
        - docs/contributing.qmd
        - CHANGELOG.qmd
    - title: API
      contents: api/*.qmd
