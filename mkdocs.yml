site_name: jaxreplay
site_description: Experience replay for reinforcement learning in JAX
theme: readthedocs
nav:
  - A first walk-through:
      - Getting started: index.md
      - Choosing the parts: recipes.md
      - Episode boundaries: episodes.md
      - A Python loop: host.md
  - How to:
      - Find why an agent does not learn: debugging.md
      - Load recorded data: recorded.md
      - Prepare your own data: preparing.md
      - Hold pixels: storage.md
      - Run many actors: actors.md
      - Save and resume: checkpoints.md
      - Keep a compiled loop fast: vmap.md
      - Use many devices: sharding.md
      - Draw in other ways: drawing.md
      - Read histories and action chunks: chunks.md
      - Rebuild a recent agent: agents.md
      - Keep and rank steps: keeping.md
      - Come from flashbax: flashbax.md
      - Come from another library: migrating.md
  - Reference:
      - API: api.md
      - Performance: performance.md
      - All benchmarks: benchmarks.md
      - GPUs and TPUs: accelerators.md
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
