site_name: espjax
docs_dir: .
site_dir: site
exclude_docs: |
  /*
  !/assets/
  !/README.md
  !/CHANGELOG.md
  !/docs/
  /docs/hooks/
  !/results/
not_in_nav: /results/
validation: { omitted_files: warn, anchors: warn, unrecognized_links: warn }

theme:
  name: material
  font: false # it would be fetched
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette: { primary: blue grey, accent: blue }
extra_css: [docs/site.css]
extra:
  homepage: index.html # on a disk, a link to the folder would list its files
  polyfills: [docs/iframe-worker.js]

hooks: [docs/hooks/settings_page.py, docs/hooks/reference.py, docs/hooks/phone_tables.py]
plugins:
  - same-dir
  - search
  - offline # so that the built pages open from a disk
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks/docstrings.py]
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_named_value: false, returns_multiple_items: false }
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
markdown_extensions:
  - admonition
  - def_list
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Start:
      - Overview: README.md
      - Tutorial: docs/tutorial.md
      - Glossary: docs/glossary.md
      - Changes: CHANGELOG.md
  - Train agents:
      - Training: docs/training.md
      - Algorithms: docs/algorithms.md
      - Using a trained policy: docs/policies.md
      - Run folders and resuming: docs/folders.md
      - Demonstrations, preferences and shaping: docs/goals.md
  - Understand an agent:
      - Explanations: docs/explanations.md
      - Summaries and comparisons: docs/summaries.md
      - Audits: docs/audit.md
  - Compare and tune:
      - Sweeps: docs/sweeps.md
      - Tuning: docs/tuning.md
      - Reports: docs/reports.md
  - Scale up:
      - GPUs: docs/gpu.md
      - Clusters: docs/clusters.md
  - Bring your own:
      - Gymnasium and Stable-Baselines3: docs/gymnasium.md
      - Environment and features: docs/environments.md
      - Agent: docs/agents.md
  - Pick an environment:
      - brax, navix, jumanji and pgx: docs/suites.md
      - Grid world: docs/grid-world.md
      - Lunar Lander: docs/lunar-lander.md
      - Tug-of-War: docs/tug-of-war.md
  - Check the results:
      - Scores: results/scores.md
      - Default settings: results/defaults.md
      - Faithfulness: results/faithfulness.md
      - Planted bugs: results/planted_bugs.md
      - Models of Stable-Baselines3: results/stable_baselines.md
      - Performance: docs/performance.md
      - The ESP paper: docs/paper.md
  - Reference: # docs/hooks/reference.py adds the generated pages
      - Settings: docs/settings.md
  - Contribute:
      - Contributing: docs/contributing.md
      - Architecture: docs/architecture.md
