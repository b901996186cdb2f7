"""All that knows about XLA, a platform or a version of JAX. Nothing here knows of replay."""
