"""`Buffer` and its operations, and the buffers that are made of other buffers."""
