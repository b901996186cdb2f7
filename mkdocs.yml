site_name: jaxreplay
site_description: Experience replay for reinforcement learning in JAX
theme: readthedocs
nav:
  - Getting started: index.md
  - Choosing the parts: recipes.md
  - Positions, starts, queues and mixtures: drawing.md
  - Recent agents: agents.md
  - Keeping and ranking: keeping.md
  - Episode boundaries: episodes.md
  - When the agent does not learn: debugging.md
  - Gymnasium and Minari: host.md
  - Actors and host memory: actors.md
  - Seeds and sweeps: vmap.md
  - Checkpoints: checkpoints.md
  - Many devices: sharding.md
  - Performance: performance.md
  - GPUs and TPUs: accelerators.md
  - Examples and results: examples.md
  - Moving from other libraries: migrating.md
  - Limits: limits.md
  - API reference: api.md
  - Contributing: contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            members_order: source
            merge_init_into_class: true
