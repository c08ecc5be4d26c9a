site_name: grpo-operator
theme:
  name: material
  font: false
  features: [navigation.tabs, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
hooks: [scripts/site_files.py]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub's anchors
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Home: index.md
  - Tutorials: [tutorials/laptop.md, tutorials/cluster.md, tutorials/agent.md]
  - How-to guides:
      - Plan a run: [guides/gpus.md, guides/migrating.md]
      - Fix a run: [guides/not-learning.md, guides/slow.md, guides/restarting.md]
      - Do more: [guides/tools.md, guides/sft.md, guides/sweeps.md, guides/retriever.md, guides/publishing.md]
      - Run the platform: [guides/install.md, guides/monitoring.md]
  - Reference:
      - The manifest and the command:
          [reference/running.md, reference/fields.md, reference/trainer-args.md, reference/importing.md, reference/preflight.md]
      - Data and rewards: [reference/data.md, reference/rewards.md, reference/maths.md, reference/code-tests.md]
      - Agents:
          [reference/agents.md, reference/episodes.md, reference/tasks.md, reference/gyms.md, reference/sandbox.md, reference/sessions.md]
      - Scale: [reference/sampling.md, reference/sharding.md, reference/checkpoints.md]
      - Results: [reference/benchmarks.md, reference/health.md]
      - Operations: [reference/recovery.md, reference/security.md, reference/formats.md]
  - Design: [design/architecture.md, design/performance.md, design/testing.md, design/contributing.md]
