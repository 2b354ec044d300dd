site_name: airflow-kmeans
site_description: An Apache Airflow provider that runs k-means inside ClickHouse
site_dir: build/site
use_directory_urls: false # so that the site also opens from the disk
exclude_docs: |
  hooks/
  images/*.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false # it would load from another host
extra_css: [style.css]

hooks: [docs/hooks/reference.py, docs/hooks/repository_files.py]
markdown_extensions:
  - codehilite: { noclasses: true, guess_lang: false }
  - toc: { permalink: true }
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Quick start: index.md
  - Tutorial: tutorial.md
  - Guides:
      - features.md
      - algorithms.md
      - report.md
      - rules.md
      - airflow.md
      - scheduling.md
      - partitions.md
      - models.md
      - predictions.md
      - exporting.md
      - command.md
      - groups-and-tiers.md
      - places-and-territories.md
      - embeddings.md
      - group-means.md
      - shards.md
      - dbt.md
      - production.md
      - troubleshooting.md
      - examples.md
  - API reference:
      - reference/settings.md
      - reference/functions.md
      - reference/results.md
      - reference/operators.md
      - reference/command.md
  - Behavior reference:
      - reference/preparation.md
      - reference/algorithms.md
      - reference/kmeans.md
      - reference/recurring-runs.md
      - reference/airflow.md
      - reference/report.md
      - reference/views.md
      - reference/predictions.md
      - reference/files.md
      - reference/search.md
      - reference/group-means.md
      - reference/servers.md
      - reference/grants.md
      - reference/tables.md
  - Project:
      - performance.md
      - testing.md
      - architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
