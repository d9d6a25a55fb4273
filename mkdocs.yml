site_name: spa-rl
site_description: Train and evaluate LLM agents with reinforcement learning
site_dir: build/site
strict: true
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
hooks: [scripts/docs_hooks.py]
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options: { show_root_heading: true, show_root_full_path: false, show_if_no_docstring: true, show_bases: false, members_order: source, filters: ["!^_", "^__call__$"] }
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }
nav:
  - README.md
  - Start here: [tutorial.md, concepts.md, limits.md]
  - Bring your tasks: [agents.md, environments.md, tools.md, images.md, repair.md, webshop.md, serving.md, alfworld.md, data.md]
  - Train: [recipes.md, baselines.md, your-own-method.md, watching.md, server.md, server.zh.md, fast.md, cluster.md, container.md]
  - Measure and report: [after-a-run.md, report.md, study.md, credit.md, results.md]
  - Reference: [settings.md, python.md, reference.md, runs.md, method.md, manual.md, hours.md, development.md, CONTRIBUTING.md, CHANGELOG.md]
