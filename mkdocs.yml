site_name: jaxreplay
site_description: Experience replay for reinforcement learning in JAX
theme: readthedocs
nav:
  - Start here:
      - Getting started: index.md
      - A Python loop: host.md
      - Choosing the parts: recipes.md
      - Episode boundaries: episodes.md
  - How to:
      - Find why an agent does not learn: debugging.md
      - Load recorded data: recorded.md
      - Hold pixels: storage.md
      - Run many actors: actors.md
      - Save and resume: checkpoints.md
      - Use many seeds and devices: vmap.md
      - Draw in other ways: drawing.md
      - Come from another library: migrating.md
  - Reference:
      - API: api.md
      - Performance: performance.md
      - Examples and results: examples.md
      - Limits: limits.md
      - The checkpoint format: format.md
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
